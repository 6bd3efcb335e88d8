"""The HTTP server: OpenAI's routes and our own, over `frontend.engine.Engine`."""
