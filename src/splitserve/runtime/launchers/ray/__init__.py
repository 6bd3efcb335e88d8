"""Ranks as Ray actors. Only `driver` and what it runs import Ray itself."""
