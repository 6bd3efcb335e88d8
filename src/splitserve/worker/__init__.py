"""One rank's work: a plan goes in, and sampled tokens come out. Also its collectives and copies."""
