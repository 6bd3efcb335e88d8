"""Weights held as integer codes: AWQ and GPTQ checkpoints, and int8 applied while loading."""
