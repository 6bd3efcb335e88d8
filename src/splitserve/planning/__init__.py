"""Measuring a deployment, predicting one, and searching for the best."""
