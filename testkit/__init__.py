"""What the tests and the benchmarks both need. Neither of those imports the other."""
