"""HTTP plumbing for every route: connections, access checks, bodies and errors."""
