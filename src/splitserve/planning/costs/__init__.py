"""What steps, hand-offs and the front end cost: measured, imported or estimated."""
