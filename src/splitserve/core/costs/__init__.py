"""What a step costs, learned from an instance's own steps."""
