"""Which phase of which route spent the application's time."""

from typing import Any

from laggard.records.rows import Flow


def describe_flows(flows: list[Flow], count: int) -> list[dict[str, Any]]:
    """`flows` is an even sample of `count`."""
    return []
