"""`laggard report`."""
