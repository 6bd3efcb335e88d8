"""One half of a prefill and decode pair, behind a proxy that is not ours."""
