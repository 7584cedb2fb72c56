"""Readers of load tools' results. `docs/load-tools.md` says how the tools differ."""
