"""The native back end: the kernels in `csrc/`, and the Python that records programs for them."""
