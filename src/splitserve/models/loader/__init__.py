"""Finding a checkpoint, checking it and reading its tensors."""
