"""Every decision, with no I/O, torch or clock: events and the time go in, and commands come out."""
