"""What runs in a peer's own environment, where splitserve is not installed."""
