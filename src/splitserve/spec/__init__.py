"""Frozen data that every layer shares. Nothing here does I/O or imports torch."""
