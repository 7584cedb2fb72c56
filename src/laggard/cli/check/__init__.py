"""`laggard check`."""
