"""Makes one request of what several sources saw."""
