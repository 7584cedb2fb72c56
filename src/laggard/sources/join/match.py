"""Finds the rows of different sources that are one call: by id, else by trace, else by size and time."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from laggard.records.groups import grouped
from laggard.records.ids import has_real_id, shared_id
from laggard.records.latency import last_attempt_ns
from laggard.records.rows import Request
from laggard.sources.join.legs import both_legs, may_be_prefill_leg, pairs, without_decode_leg
from laggard.sources.join.merge import FITS_WITHIN_NS, INSIDE_OUT, UNIQUE_FROM_CHARS, Seen, depth, merge, sources_of
from laggard.sources.join.parts import NEARBY, whole_calls

MAX_SKEW_NS = 3600 * 10**9  # Between the clocks of two views that share only a short id, or a parent.
_ID_STYLE = re.compile(r"[a-z]+[-_]")

Views = list[Seen]


class Call(NamedTuple):
    views: Views  # Its row is what `merge` makes of these.
    of_legs: Sequence[Seen] = ()  # The first of `views` stands for these.
    prefill_leg: Request | None = None


class _Rule(NamedTuple):
    keys: Callable[[Request], Iterable[Hashable]]  # Only rows that share one are compared. Falsy ones do not count.
    allows: Callable[[Request, Request], bool]  # For the inner and the outer row.
    order: Callable[[Request], int] = last_attempt_ns  # Only rows that are near in this order are compared.


def calls(seen: Iterable[Seen]) -> list[Call]:
    """A source sees a call once, so two rows of one source stay two calls, unless they are its legs."""
    rows = list(seen)
    spans = [each.request for each in rows if each.request.sources == ["spans"]]
    rows = [each for each in rows if each.request.sources != ["spans"]] + [Seen(row) for row in whole_calls(spans)]
    by_depth = grouped(rows, lambda each: depth(each.request))
    recorded, traced, proxied, *outer = (by_depth.get(number, []) for number in range(len(INSIDE_OUT)))
    served = [[each] for each in recorded]
    served += [[each] for each in _attach(served, traced, _RULES)]
    proxied = _attach([views for views in served if views[0].request.leg], proxied, _RULES_FOR_LEGS)
    found = list(_legs_together(served))
    for alone in (proxied, *outer):
        from_a_tool = any("client" in each.request.sources for each in alone)
        rules = (_RULES + _RULES_FOR_TOOLS) if from_a_tool else _RULES
        found += [Call([each]) for each in _attach([call.views for call in found], alone, rules)]
    return found


def _legs_together(served: list[Views]) -> Iterator[Call]:
    """Each engine's views become one row first, and those from further out are of the whole call."""
    rows = [merge(views).request if _names_a_leg(views) else views[0].request for views in served]
    decode_legs = dict(pairs(rows))
    taken = set(decode_legs.values())
    for position, (views, row) in enumerate(zip(served, rows, strict=True)):
        if position in decode_legs:
            decode, trace = merge(others := served[decode_legs[position]])
            yield Call([Seen(both_legs(row, decode), trace)], [*views, *others], replace(row, leg="prefill"))
        elif row.leg == "prefill":
            yield Call([Seen(without_decode_leg(row))], views, row)
        elif position not in taken:
            yield Call(views)


def _names_a_leg(views: Views) -> bool:
    return any(each.request.leg for each in views)


def _attach(known: list[Views], rows: list[Seen], rules: Iterable[_Rule]) -> list[Seen]:
    """Adds each row to its call, and returns those that have none."""
    for rule in rules:
        if not (known and rows):
            break
        placed = set()
        for _, position, index in sorted(_pairs(known, rows, rule)):
            if position not in placed and not _has_source(known[index], rows[position].request):
                known[index].append(rows[position])
                placed.add(position)
        rows = [each for position, each in enumerate(rows) if position not in placed]
    return rows


def _pairs(known: list[Views], rows: list[Seen], rule: _Rule) -> Iterator[tuple[int, int, int]]:
    """How far apart, which row and which call."""
    index: defaultdict[Hashable, list[tuple[int, int, int]]] = defaultdict(list)
    for number, call in enumerate(known):
        for member, each in enumerate(call):
            for key in filter(None, rule.keys(each.request)):
                index[key].append((rule.order(each.request), number, member))
    for entries in index.values():
        entries.sort()
    for position, (row, _) in enumerate(rows):
        for entries in (index[key] for key in rule.keys(row) if key in index):
            middle = bisect_left(entries, (rule.order(row),))
            for _, number, member in entries[max(0, middle - NEARBY) : middle + NEARBY]:
                other = known[number][member].request
                inner, outer = sorted((other, row), key=depth)
                if rule.allows(inner, outer) and not _is_other_leg(inner, outer):
                    yield _distance_ns(other, row), position, number


def _has_source(call: Views, row: Request) -> bool:
    return any(source in sources_of(each.request) for each in call for source in sources_of(row))


def _is_other_leg(inner: Request, outer: Request) -> bool:
    """Both legs may have one id, and one engine's span must not stand in for the other's."""
    if not inner.leg or outer.sources != ["spans"]:
        return False
    if outer.leg:
        return outer.leg != inner.leg
    if inner.leg == "prefill":
        return (outer.output_tokens or 0) > 1
    return may_be_prefill_leg(outer) and inner.output_tokens != 1


def _length_ns(row: Request) -> int:
    return row.end_ns - last_attempt_ns(row)


def _ttft_ns(row: Request) -> int:
    return (row.first_chunk_ns or row.first_token_ns or row.end_ns) - last_attempt_ns(row)


def _distance_ns(one: Request, other: Request) -> int:
    if one.clock == other.clock == "epoch":
        apart_ns = abs(last_attempt_ns(one) - last_attempt_ns(other)), abs(one.end_ns - other.end_ns)
        # A gateway that failed the call, or a client that gave it up, may have waited long at one of its ends.
        return sum(apart_ns) if one.outcome == other.outcome else 2 * min(apart_ns)
    return abs(_length_ns(one) - _length_ns(other)) + abs(_ttft_ns(one) - _ttft_ns(other))


def _as_long(inner: Request, outer: Request, spare_ns: int) -> bool:
    return -FITS_WITHIN_NS <= _length_ns(outer) - _length_ns(inner) <= spare_ns + _length_ns(inner) // 10


def _in_time(inner: Request, outer: Request) -> bool:
    """Overlapping, or as two hosts' clocks might show that."""
    skewed = abs(inner.start_ns - outer.start_ns) <= MAX_SKEW_NS and _as_long(inner, outer, 10**9)
    return skewed or (last_attempt_ns(inner) < outer.end_ns and last_attempt_ns(outer) < inner.end_ns)


def _by_id(inner: Request, outer: Request) -> bool:
    """A long id names one call whatever the clocks say, if the engine's part can have lain within the other's."""
    if _in_time(inner, outer):
        return True
    fits = outer.outcome != "completed" or _length_ns(outer) >= _length_ns(inner) - FITS_WITHIN_NS
    return (
        len(inner.id) >= UNIQUE_FROM_CHARS and ("client" in outer.sources or fits) and not _tokens_differ(inner, outer)
    )


def _ids_differ(one: Request, other: Request) -> bool:
    """Two ids of one kind name two calls. An engine's own number for a call is not of the response id's kind."""
    styles = [_ID_STYLE.match(each.id) for each in (one, other)]
    same_kind = all(styles) and len({style[0] for style in styles if style}) == 1
    return same_kind and one.id != other.id and has_real_id(one) and has_real_id(other)


def _tokens_differ(one: Request, other: Request) -> bool:
    """Either count alone may: by a chat template, or by a sequence whose span is yet to come."""
    counts = (one.prompt_tokens, other.prompt_tokens), (one.output_tokens, other.output_tokens)
    return all(None not in pair and pair[0] != pair[1] for pair in counts)


def _began_inside(inner: Request, outer: Request) -> bool:
    return last_attempt_ns(outer) - FITS_WITHIN_NS <= inner.start_ns <= outer.end_ns + FITS_WITHIN_NS


def _family(row: Request) -> list[Hashable]:
    """Shared by a row and the application's call that it lies under."""
    return [(row.trace_id, span) for span in (row.span_ids if "app" in row.sources else [row.parent_span_id]) if span]


def _by_parent(inner: Request, outer: Request) -> bool:
    return inner.parent_span_id in outer.span_ids and _in_time(inner, outer) and not _ids_differ(inner, outer)


def _by_trace(inner: Request, outer: Request) -> bool:
    encloses = outer.outcome != "completed" or inner.end_ns <= outer.end_ns + FITS_WITHIN_NS
    return _began_inside(inner, outer) and encloses and not (_ids_differ(inner, outer) or _tokens_differ(inner, outer))


def _by_size(inner: Request, outer: Request) -> bool:
    """For a call that ended before a response could name it."""
    # A gateway between the two may turn any answer into an error of its own.
    statuses = set() if (outer.http_status or 0) >= 500 else {inner.http_status, outer.http_status} - {None}
    traces = {inner.trace_id, outer.trace_id} - {""}
    differ = len(statuses) > 1 or len(traces) > 1 or _tokens_differ(inner, outer)
    return not (has_real_id(inner) and has_real_id(outer)) and not differ and _began_inside(inner, outer)


def _is_that_leg(inner: Request, outer: Request) -> bool:
    as_much = outer.output_tokens in (None, inner.output_tokens)
    return as_much and _began_inside(inner, outer) and not _ids_differ(inner, outer)


def _by_duration(inner: Request, outer: Request) -> bool:
    """For a load tool that keeps no response ids. A chat template adds to the prompt, so only the output must agree."""
    if outer.sources != ["client"] or inner.observer != "server" or _ids_differ(inner, outer):
        return False
    return _as_long(inner, outer, 10**8) and (outer.clock != "epoch" or _began_inside(inner, outer))


_RULES = (
    _Rule(lambda row: [shared_id(row)], _by_id),
    _Rule(_family, _by_parent),
    _Rule(lambda row: [row.trace_id], _by_trace),
    _Rule(lambda row: [row.request_bytes], _by_size),
)
_RULES_FOR_TOOLS = (
    _Rule(lambda row: [row.output_tokens and (row.prompt_tokens, row.output_tokens)], _by_duration, _length_ns),
    _Rule(lambda row: [row.output_tokens], _by_duration, _length_ns),
)
# A proxy before one engine. A router adds to the body, so one before the router sees another size.
_RULES_FOR_LEGS = (_Rule(lambda row: [row.request_bytes], _is_that_leg),)
