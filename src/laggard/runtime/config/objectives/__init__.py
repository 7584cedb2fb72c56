"""Objectives as text. Standard library only."""

from laggard.runtime.config.objectives.parse import parse_objective
from laggard.runtime.config.objectives.words import window_text

__all__ = ["parse_objective", "window_text"]
