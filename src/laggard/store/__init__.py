"""All SQL, for embedded ClickHouse and for a server alike."""
