"""Implementations of the ops interface, each with its sampler."""
