"""The HTTP server, and the questions that it answers."""
