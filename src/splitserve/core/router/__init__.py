"""Which instances serve a request, and what happens when one fails."""
