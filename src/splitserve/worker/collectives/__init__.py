"""Sums and gathers within a tensor parallel group."""
