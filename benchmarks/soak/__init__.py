"""Mixed requests, disconnects and kills for a long time; see docs/soak.md."""
