"""Disaggregated LLM serving."""
