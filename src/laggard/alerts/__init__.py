"""Decides when to wake someone, and tells them why. `docs/alerts.md` has the rules."""
