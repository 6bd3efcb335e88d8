"""Which tokens of which sequences an instance computes next."""
