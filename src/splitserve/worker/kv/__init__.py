"""A rank's KV memory, and copying KV into it."""
