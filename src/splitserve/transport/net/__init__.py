"""Sockets that prove the cluster token, for control messages, KV and shared memory alike."""
