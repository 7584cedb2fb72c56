"""What an engine's reader is given, and the row that it starts from."""

from collections.abc import Callable
from typing import NamedTuple

from laggard.records.rows import MAX_LABEL_CHARS, Request
from laggard.sources.spans import Span

SLACK_NS = 2_000_000  # Engines take a span's times and its latencies from different clocks.
_MARKS = ("queued_ns", "first_scheduled_ns", "inputs_ready_ns", "first_token_ns", "outputs_ready_ns", "last_token_ns")


class RequestSpans(NamedTuple):
    """The spans of one request."""

    root: Span
    below: list[Span]
    caller: Span | None  # The root's parent, if it was sent here.


class SpanReader(NamedTuple):
    is_root: Callable[[RequestSpans], bool]  # It is asked with only the root's children in `below`.
    read: Callable[[RequestSpans], Request | None]  # None: the engine's own work, and no request.
    attributes: frozenset[str]  # Only these and the events are kept of its spans.
    events: frozenset[str] = frozenset()
    is_part: Callable[[Span], bool] = lambda _: False  # It belongs under a root, arrived or not.
    is_whole: Callable[[RequestSpans], bool] = lambda _: True  # False while another process has yet to send its part.
    prepare: Callable[[list[Span]], list[Span]] = list  # Mends the shape of a trace before any engine reads it.
    name: str = ""  # For `Request.engine`.


def new_request(tree: RequestSpans, request_id: str) -> Request:
    root = tree.root
    if request_id.isdigit():
        # A counter: every replica gives out the same ones, and would have its requests joined with the others'.
        request_id = f"{request_id}-{root.span_id}"[-MAX_LABEL_CHARS:]
    return Request(
        request_id or root.span_id,
        root.start_ns,
        root.end_ns,
        outcome="failed" if root.failed else "completed",
        sources=["spans"],
        replica=root.replica,
        trace_id=root.trace_id,
        parent_span_id=root.parent_id,
        span_ids=[root.span_id],
    )


def drop_impossible_marks(request: Request) -> None:
    """Marks that are out of order, or before the start, measure nothing, and there is no telling which is wrong."""
    marks = [request.start_ns - SLACK_NS, *(t for name in _MARKS if (t := getattr(request, name)) is not None)]
    if marks != sorted(marks):
        for name in _MARKS:
            setattr(request, name, None)


def within_ns(span: Span, seconds: float | None) -> int | None:
    """A latency that is longer than its span is wrong."""
    if seconds is None or seconds * 1e9 > span.end_ns - span.start_ns + SLACK_NS:
        return None
    return round(seconds * 1e9)


def after(t_ns: int | None, duration_ns: int | None) -> int | None:
    return None if t_ns is None or duration_ns is None else t_ns + duration_ns


def before(t_ns: int | None, duration_ns: int | None) -> int | None:
    return None if t_ns is None or duration_ns is None else t_ns - duration_ns
