"""Moves KV bytes from one rank's pool into another's, and says when it has finished."""
