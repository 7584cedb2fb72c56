"""Decides when to wake someone, and tells them why. `docs/alerts/rules.md` has the rules."""
