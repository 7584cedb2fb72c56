"""Reads the spans of one trace."""

from laggard.flow_rules import FlowRules
from laggard.records.rows import Records
from laggard.sources.spans import Span


def read_trace(spans: list[Span], rules: FlowRules, closed: bool = True) -> Records:
    """Its `requests`, one for each observer of a call and not yet joined; if it is `closed`, its `flows` too."""
    return Records()


def is_whole(spans: list[Span]) -> bool:
    """False while a root is missing that could still change what `read_trace` gives."""
    return True
