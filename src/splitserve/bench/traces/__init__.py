"""Reading trace files as workloads."""
