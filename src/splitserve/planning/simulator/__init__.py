"""Predicting how a deployment serves a workload: analytic bounds, and discrete-event simulation."""
