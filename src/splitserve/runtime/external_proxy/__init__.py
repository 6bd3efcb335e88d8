"""A KV producer or consumer, behind a proxy that is not ours."""
