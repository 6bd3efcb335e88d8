"""Finding reasoning and tool calls in a model's output."""
