"""`laggard whatif`."""
