"""Mooncake and NIXL: outside libraries that read a peer's registered memory."""
