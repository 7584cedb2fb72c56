"""`laggard run`, and how the recorder gets into the engine."""
