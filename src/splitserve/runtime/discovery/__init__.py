"""How instances and routers that were started apart find each other."""
