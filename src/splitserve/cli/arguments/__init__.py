"""Flags and config files that several commands share."""
