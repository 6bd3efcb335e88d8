"""Requests to send, and when."""
