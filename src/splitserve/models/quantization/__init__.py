"""Weights held as codes: how checkpoints describe and store them, and quantising at load."""
