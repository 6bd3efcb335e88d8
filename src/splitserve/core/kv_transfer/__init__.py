"""Saving KV for later or for another instance, and loading it."""
