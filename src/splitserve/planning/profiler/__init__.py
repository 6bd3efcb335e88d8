"""Timing the real engine, to make a profile."""
