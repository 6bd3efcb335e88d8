"""Workloads, the load generator that sends them, and the score of a run."""
