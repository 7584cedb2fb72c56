"""The SQL that reads the store, by who asks."""
