"""What only the embedded engine needs."""
