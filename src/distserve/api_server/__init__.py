"""DistServe's HTTP server."""
