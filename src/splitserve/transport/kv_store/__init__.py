"""Keeps KV bytes by name, outside the instance."""
