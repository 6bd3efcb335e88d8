"""The Triton back end. Only `gpu.py` and `driver.py` need a GPU; the rest also runs interpreted."""
