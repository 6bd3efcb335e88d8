"""The process of one rank: its control loop, and the threads that run its worker."""
