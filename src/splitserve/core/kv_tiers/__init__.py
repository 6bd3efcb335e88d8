"""The tiers under the pool: what is written to them, and when it is loaded instead of computed."""
