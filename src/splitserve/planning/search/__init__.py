"""The search for the best deployment: bounds, then single replicas, then whole deployments."""
