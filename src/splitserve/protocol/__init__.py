"""Frozen messages between processes."""
