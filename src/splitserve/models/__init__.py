"""Architectures, written once over the ops interface, and the checkpoints that fill them."""
