"""Owns the store: takes batches in and answers questions over HTTP."""
