"""Hooks into engines, one package for each."""
