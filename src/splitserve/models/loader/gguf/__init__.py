"""Reading llama.cpp's GGUF files: their headers, a model's config from those, and its tensors."""
