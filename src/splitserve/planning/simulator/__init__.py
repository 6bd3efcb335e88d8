"""Predicting how a deployment serves a workload: by arithmetic, and in virtual time."""
