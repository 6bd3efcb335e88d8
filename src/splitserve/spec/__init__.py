"""Frozen data that every layer shares. Only `textfile` does I/O, and nothing imports torch."""
