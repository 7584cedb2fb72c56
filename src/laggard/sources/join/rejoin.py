"""Makes the stored requests of some views of calls. The result depends on the views, and not on their order."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from laggard.records.groups import grouped
from laggard.records.ids import has_real_id
from laggard.records.latency import last_attempt_ns
from laggard.records.legs import has_legs, leg_name, prefill_leg_name
from laggard.records.rows import Request
from laggard.runtime.codec import BadRow, bounded
from laggard.sources.join.match import Call, calls
from laggard.sources.join.merge import Seen, depth, merge, sources_of
from laggard.sources.spans import span_keys

log = logging.getLogger(__name__)


class JoinedRequest(NamedTuple):
    result: Seen
    views: list[Request]  # Those that it stands for.
    prefill_leg: Request | None = None


def rejoin(views: list[Seen]) -> list[JoinedRequest]:
    views = _without_repeats(sorted(views, key=lambda view: _order(view.request)))
    try:
        found = calls(views)
    except Exception:
        log.exception("could not join %d rows, so each is stored on its own", len(views))
        found = [Call([view]) for view in views]
    by_key = {key: view.request for view in views for key in _keys(view.request)}
    joined = []
    for call in sorted(found, key=lambda call: _order(call.views[0].request)):
        seen = (*call.of_legs, *call.views)
        members = {id(row): row for each in seen for key in _keys(each.request) if (row := by_key.get(key))}
        if members:
            joined.append(JoinedRequest(_merged(call), list(members.values()), call.prefill_leg))
    placed = {id(row) for each in joined for row in each.views}
    joined += [JoinedRequest(view, [view.request]) for view in views if id(view.request) not in placed]
    return list(_with_unique_keys(joined))


def _order(row: Request) -> tuple[object, ...]:
    return row.start_ns, row.end_ns, row.id, row.replica, row.sources, row.trace_id, row.span_ids


def _keys(row: Request) -> list[object]:
    """An engine's several spans of one call become one new row, which has the keys of them all."""
    return [*span_keys(row)] if row.sources == ["spans"] and row.span_ids else [id(row)]


def _merged(call: Call) -> Seen:
    try:
        request, trace = merge(call.views)
        is_new = len(call.views) > 1 or call.of_legs
        return Seen(bounded(request), trace and bounded(trace)) if is_new else Seen(request, trace)
    except BadRow:
        return min(call.of_legs[-1:] or call.views, key=lambda view: depth(view.request))


def _with_unique_keys(joined: list[JoinedRequest]) -> Iterator[JoinedRequest]:
    """A request is known by its id and its end, so one of two that share both ends a nanosecond later."""
    taken: set[tuple[str, int]] = set()
    moved_to: dict[tuple[str, int], int] = {}
    for (row, trace), views, prefill_leg in joined:
        end_ns = moved_to.get((row.id, row.end_ns), row.end_ns)
        while (row.id, end_ns) in taken and end_ns < 2**63 - 1:
            end_ns += 1
        taken.add((row.id, end_ns))
        if end_ns != row.end_ns:
            moved_to[row.id, row.end_ns] = end_ns
            row, trace = replace(row, end_ns=end_ns), trace and replace(trace, end_ns=end_ns)
        yield JoinedRequest(Seen(row, trace), views, prefill_leg)


def _without_repeats(views: list[Seen]) -> list[Seen]:
    """Leaves out those that another holds already, as an imported request does, or one whose own views have expired."""
    rows = [view.request for view in views]
    by_span = grouped(((key, row) for row in rows for key in span_keys(row)), lambda pair: pair[0])
    whole = [row for row in rows if len(row.sources) > 1 or has_legs(row)]
    held_legs = {prefill_leg_name(row) for row in whole if has_legs(row)}
    by_name = grouped(((name, row) for row in whole for name in (row.id, row.request_bytes)), lambda pair: pair[0])

    def is_repeat(row: Request) -> bool:
        if row.leg == "prefill" and leg_name(row) in held_legs:
            return True
        sharing = (other for key in span_keys(row) for _, other in by_span[key])
        named = (other for _, other in by_name.get(row.id if has_real_id(row) else row.request_bytes, ()))
        return any(_holds_spans_of(each, row) for each in sharing) or any(_was_made_from(each, row) for each in named)

    return [view for view in views if not is_repeat(view.request)]


def _holds_spans_of(whole: Request, row: Request) -> bool:
    sizes = [(len(each.sources), len(each.span_ids), _order(each)) for each in (whole, row)]
    return set(row.sources) <= set(whole.sources) and sizes[0] > sizes[1]


def _was_made_from(whole: Request, row: Request) -> bool:
    [source, *others] = sources_of(row)
    if others or source not in whole.sources or has_legs(row):
        return False
    if source == "recorder":
        return row.start_ns == (whole.arrival_ns or whole.start_ns) and row.replica == whole.replica
    if source == "proxy" and "app" in whole.sources:
        return last_attempt_ns(whole) <= row.start_ns and row.end_ns <= whole.end_ns
    # It may have been moved onto an engine's clock.
    return source == "proxy" and 0 <= (whole.end_ns - whole.start_ns) - (row.end_ns - row.start_ns) <= 1
