"""Reads an application's spans: its calls to models, and the flow around them."""

from laggard.flow_rules import FlowRules
from laggard.records.rows import Records
from laggard.sources.spans import Span

ATTRIBUTES: frozenset[str] = frozenset()
EVENTS: frozenset[str] = frozenset()


def has_root(spans: list[Span]) -> bool:
    """Whether the span that began the application's part of this trace has arrived."""
    return any(not span.parent_id for span in spans)


def read_app(spans: list[Span], served: Records, rules: FlowRules, closed: bool) -> Records:
    """`spans` are one trace's, less the engines' own, whose requests are in `served`.

    Until the trace is `closed` it gives no flow, and no failed call, since a retry may follow.
    """
    return Records()
