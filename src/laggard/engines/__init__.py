"""Hooks into engines: one package for each, and `common` for what they share. See the README beside this file."""
