"""The sockets and the clock around `core.router`."""
