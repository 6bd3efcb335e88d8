"""Moving a prompt's KV between instances."""
