"""Sums and gathers within a tensor parallel group, and exchanges between data-parallel groups."""
