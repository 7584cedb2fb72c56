"""One row from several observers of a call. The engine gives the marks, and the one nearest the user the times."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from laggard.records.chunks import OF_LONGEST_GAP
from laggard.records.ids import has_real_id
from laggard.records.latency import last_attempt_ns
from laggard.records.rows import INSTANTS, Request, Source, Trace
from laggard.sources.spans import span_ids_of

INSIDE_OUT: tuple[Source, ...] = ("recorder", "spans", "proxy", "app", "client")
FITS_WITHIN_NS = 20_000_000  # An engine may stamp its end a moment after the client has it.
UNIQUE_FROM_CHARS = 12  # A shorter id, such as a counter, may be another call's when the clocks disagree.
_FROM_INSIDE = (
    *("model", "trace_id", "parent_span_id", "finish_reason", "request_bytes", "engine"),
    *("prompt_tokens", "output_tokens", "cached_tokens", "max_tokens", "leg", "leg_key"),
    *("adapter", "stream_interval", "drafted_tokens", "accepted_tokens", "first_chunk_tokens", "first_chunk_steps"),
)
_SAMPLING = ("n", "sampling", "logprobs")
_FROM_OUTSIDE = ("route", "tenant", "http_status", "client_wait_ns")
_RETRY = ("attempt_ns", "attempts", "failed_upstream")
_GAPS = ("max_gap_ns", "max_gap_end_ns", "gap_bins", "gap_counts")


class Seen(NamedTuple):
    request: Request
    trace: Trace | None = None


def sources_of(request: Request) -> Sequence[Source]:
    """A recording need not name them."""
    return request.sources or ("recorder",)


def all_sources(requests: Sequence[Request]) -> list[Source]:
    return [source for source in INSIDE_OUT if any(source in sources_of(each) for each in requests)]


def depth(request: Request) -> int:
    return min(map(INSIDE_OUT.index, sources_of(request)))


def merge(call: Sequence[Seen]) -> Seen:
    if len(call) == 1:
        return call[0]
    ordered = sorted(call, key=lambda seen: depth(seen.request))
    marked = next((n for n, seen in enumerate(ordered) if seen.request.last_token_ns is not None), 0)
    offsets_ns = [_offset_ns(seen.request, ordered[marked].request) for seen in ordered]
    # An agent sets its time by the collector's, and the sender of a span does not.
    trusted = next((n for n, seen in enumerate(ordered) if _is_from_an_agent(seen.request)), marked)
    views = [_shifted(seen, ns - offsets_ns[trusted]) for seen, ns in zip(ordered, offsets_ns, strict=True)]
    inside_out = [seen.request for seen in views]
    engine = inside_out[marked]
    # Of two that are as near the user, the first here wins: the client's side, then the recorder, then spans.
    nearest = [seen for seen in reversed(views) if seen.request.observer == "client"]
    nearest += [seen for seen in views if seen.request.observer != "client"]
    outside_in = [seen.request for seen in nearest]
    user = outside_in[0]
    row = replace(
        engine,
        id=_best_id(inside_out),
        start_ns=user.start_ns,
        end_ns=user.end_ns,
        observer=user.observer,
        outcome="failed" if user.outcome == "completed" and engine.outcome == "failed" else user.outcome,
        sources=all_sources(inside_out),
        span_ids=span_ids_of(inside_out, _first(inside_out, "trace_id")),
        labels={name: value for each in reversed(inside_out) for name, value in each.labels.items()},
        first_chunk_ns=_first(outside_in, "first_chunk_ns") or engine.first_token_ns,
        **{name: _first(inside_out, name) for name in _FROM_INSIDE},
        **{name: _first(outside_in, name) for name in _FROM_OUTSIDE},
        **_together(outside_in, _RETRY),
        **_together(outside_in, _GAPS),
        **_together(inside_out, _SAMPLING),
    )
    # What the engine says of its longest gap holds only if the user's longest gap is that one.
    same_gap = _together((each for each in inside_out if _share_longest_gap(each, row)), OF_LONGEST_GAP)
    for name in OF_LONGEST_GAP:
        setattr(row, name, same_gap.get(name))
    if row.id != engine.id:
        row.engine_ids = engine.sequences
    if row.frontend_done_ns is None and engine.last_token_ns and engine.observer != user.observer:
        row.frontend_done_ns = engine.end_ns  # A span ends there, and what follows is the way to the client.
    if user.outcome != engine.outcome:
        row.finish_reason = (user if row.outcome == user.outcome else engine).finish_reason
    trace = next((seen.trace for seen in nearest if seen.trace), None)
    # The row's gaps are the nearest observer's, and another's trace would contradict them.
    if trace and row.max_gap_end_ns is not None and row.max_gap_end_ns not in trace.chunk_ns:
        trace = replace(trace, chunk_ns=[], chunk_tokens=[])
    return Seen(row, trace and replace(trace, id=row.id, end_ns=row.end_ns, replica=row.replica))


def _share_longest_gap(one: Request, other: Request) -> bool:
    if not (one.max_gap_ns and one.max_gap_end_ns and other.max_gap_ns and other.max_gap_end_ns):
        return False
    start_ns = max(one.max_gap_end_ns - one.max_gap_ns, other.max_gap_end_ns - other.max_gap_ns)
    return 2 * (min(one.max_gap_end_ns, other.max_gap_end_ns) - start_ns) > max(one.max_gap_ns, other.max_gap_ns)


def _is_from_an_agent(request: Request) -> bool:
    return request.clock == "epoch" and not {"recorder", "proxy"}.isdisjoint(sources_of(request))


def _best_id(inside_out: list[Request]) -> str:
    """The one that the response carried. A span may hold only the engine's own number, and a tool its own name."""
    order = sorted(inside_out, key=lambda each: (not has_real_id(each), each.sources in (["spans"], ["client"])))
    return order[0].id


def _first(requests: list[Request], name: str) -> Any:
    values = [getattr(each, name) for each in requests]
    return next((value for value in values if value not in (None, "")), values[0])


def _together(requests: Iterable[Request], names: tuple[str, ...]) -> dict[str, Any]:
    """Fields that belong together, from the first that has the first of them."""
    found = next((each for each in requests if getattr(each, names[0]) is not None), None)
    return {name: getattr(found, name) for name in names} if found else {}


def _offset_ns(outer: Request, engine: Request) -> int:
    """What moves an observer onto the engine's clock: 0 if its times already enclose the engine's."""
    start_ns, engine_end_ns = last_attempt_ns(outer), engine.last_token_ns or engine.end_ns
    began_before = start_ns <= engine.start_ns + FITS_WITHIN_NS
    ended_after = outer.end_ns >= (engine_end_ns if outer.outcome == "completed" else engine.start_ns) - FITS_WITHIN_NS
    if outer is engine or (began_before and ended_after and outer.clock == engine.clock):
        return 0
    # As in NTP, the way in is taken to be as long as the way out.
    spare_ns = (outer.end_ns - start_ns) - (engine_end_ns - engine.start_ns)
    if outer.first_chunk_ns is not None and engine.first_token_ns is not None:
        spare_ns = min(spare_ns, (outer.first_chunk_ns - start_ns) - (engine.first_token_ns - engine.start_ns))
    return engine.start_ns - start_ns - max(0, spare_ns) // 2


def _shifted(seen: Seen, offset_ns: int) -> Seen:
    if not offset_ns:
        return seen
    request, trace = seen
    moved: dict[str, Any] = {name: t + offset_ns for name in INSTANTS if (t := getattr(request, name)) is not None}
    return Seen(replace(request, **moved), trace and replace(trace, chunk_ns=[t + offset_ns for t in trace.chunk_ns]))
