"""Starting instances, watching their ranks, and replacing those that fail."""
