"""Control connections between processes."""
