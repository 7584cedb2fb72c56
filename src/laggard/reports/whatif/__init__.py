"""The tail as it would be with fan-out, with hedging, or without a cause or a tenant. See `docs/whatif.md`."""
