"""Lays out the report's flows."""

from laggard.client import Json


def flow_lines(routes: list[Json]) -> list[str]:
    return []
