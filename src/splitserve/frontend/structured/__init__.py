"""Structured outputs: from a schema, a pattern or a choice to a grammar."""
