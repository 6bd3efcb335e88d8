"""Real processes, sockets and time around the core."""
