"""Watching a server: a record of each request, the instances' counters, and what they add up to."""
