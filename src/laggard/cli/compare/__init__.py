"""`laggard compare`."""
