"""Requests as columns of numbers in time order: what `compare` and `whatif` work on, and what a baseline keeps."""
