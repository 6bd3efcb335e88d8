"""All the evidence for the GPU back end, from one unattended command. See docs/gpu.md."""
