"""What the replay says of a change, and the search for settings."""
