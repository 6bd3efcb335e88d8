"""Sampling on the last stage's first rank, under each request's grammar."""
