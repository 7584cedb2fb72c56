"""Puts together an engine's several spans of one call, one for each of its sequences."""

import re
from collections.abc import Callable
from dataclasses import replace

from laggard.records.groups import grouped
from laggard.records.rows import Request
from laggard.sources.spans import span_ids_of

TOGETHER_NS = 2_000_000  # The sequences of a call have its arrival time.
NEARBY = 32  # A row is compared with this many neighbours on each side, which bounds the work.
_RANDOM = re.compile(r"[0-9a-f]{12}")


def whole_calls(rows: list[Request]) -> list[Request]:
    rows = sorted(rows, key=lambda row: row.start_ns)
    same_id = grouped(rows, lambda row: (row.id, row.replica, row.leg) if row.engine_ids else id(row))
    return [call for siblings in same_id.values() for call in _sequences_together(siblings)]


def _are_sequences(one: Request, other: Request) -> bool:
    """Whether two rows with one id are of one call. A client may reuse an id, or end it like an index."""
    if one.parent_span_id != other.parent_span_id:
        return False
    if abs(one.start_ns - other.start_ns) <= TOGETHER_NS:
        return True
    # Older releases stamp each prompt of a list as they come to it.
    overlap = one.start_ns < other.end_ns and other.start_ns < one.end_ns
    return overlap and bool(_RANDOM.search(one.id)) and not set(one.engine_ids) & set(other.engine_ids)


def _sequences_together(rows: list[Request]) -> list[Request]:
    calls = [[rows[0]]]
    for row in rows[1:]:
        if not (_are_sequences(calls[-1][0], row) or _are_sequences(calls[-1][-1], row)):
            calls.append([])
        calls[-1].append(row)
    return [parts[0] if len(parts) == 1 else _one_call(parts) for parts in calls]


def _one_call(parts: list[Request]) -> Request:
    def over(parts: list[Request], name: str, combine: Callable[[list[int]], int]) -> int | None:
        values = [getattr(part, name) for part in parts]
        return None if None in values else combine(values)

    # With n > 1 the sequences share one prompt, and one id.
    prompts = list({tuple(part.engine_ids): part for part in parts}.values())
    return replace(
        parts[0],
        end_ns=max(part.end_ns for part in parts),
        outcome=next((part.outcome for part in parts if part.outcome != "completed"), "completed"),
        span_ids=span_ids_of(parts, parts[0].trace_id),
        engine_ids=[name for part in parts for name in part.sequences],
        prompt_tokens=over(prompts, "prompt_tokens", sum),
        cached_tokens=over(prompts, "cached_tokens", sum),
        output_tokens=over(parts, "output_tokens", sum),
        submitted_ns=over(parts, "submitted_ns", min),
        queued_ns=over(parts, "queued_ns", min),
        first_scheduled_ns=over(parts, "first_scheduled_ns", min),
        first_token_ns=over(parts, "first_token_ns", min),
        first_chunk_ns=over(parts, "first_chunk_ns", min),
        last_token_ns=over(parts, "last_token_ns", max),
        frontend_done_ns=over(parts, "frontend_done_ns", max),
    )
