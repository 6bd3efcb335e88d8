"""Sharing a machine's memory, cores and GPUs between ranks."""
