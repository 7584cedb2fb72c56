"""Reads objectives as people write them."""

from laggard.records.objectives import Objective


def parse_objective(text: str, where: str = "--slo") -> Objective:
    raise NotImplementedError
