"""Text in and text out: tokenising, chat templates, stop strings, `LLM` and `AsyncLLM`."""
