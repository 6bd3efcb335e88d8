"""OpenAI's and vLLM's routes: their requests, and the writing of their replies."""
