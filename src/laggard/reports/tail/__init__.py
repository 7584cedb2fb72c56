"""Why the slowest requests are slow."""
