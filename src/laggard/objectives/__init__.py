"""Objectives as text. Standard library only."""

from laggard.objectives.parse import parse_objective
from laggard.objectives.words import window_text

__all__ = ["parse_objective", "window_text"]
