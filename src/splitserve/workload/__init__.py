"""Requests to send, and the score of how they were served."""
