"""Which KV blocks each sequence holds, and which prefixes are cached."""
