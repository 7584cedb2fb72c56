"""What the alert rules ask."""
