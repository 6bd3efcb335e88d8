"""Measure a server under load, or a KV transport."""

NAMES = ("serve", "transfer")
