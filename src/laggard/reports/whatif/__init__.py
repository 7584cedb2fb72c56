"""The tail with fan-out, with hedging, or without a cause or a tenant. See `docs/causes/changes.md`."""
