"""The reader of anyone's own request log."""
