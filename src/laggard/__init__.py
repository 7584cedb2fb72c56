"""Laggard says why the P99 of a served model is bad. The public Python API is `laggard.sdk`."""

__version__ = "0.1.0"
