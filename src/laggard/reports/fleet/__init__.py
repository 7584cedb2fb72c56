"""Ranks and GPUs side by side."""
