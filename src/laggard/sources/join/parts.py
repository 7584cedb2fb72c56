"""Puts together an engine's several spans of one call: its sequences, and its prefill and decode legs."""

import re
from collections.abc import Callable, Hashable
from dataclasses import replace

from laggard.records.groups import grouped
from laggard.records.rows import Request
from laggard.sources.spans import span_ids_of

LEG = "leg"  # The label, where a span says which leg it is.
PREFILL_REPLICA = "prefill_replica"
MAX_HANDOVER_NS = 60 * 10**9
PROMPT_HANDOVER_NS = 10**9  # Where nothing but its timing says that a call is a decode leg.
TOGETHER_NS = 2_000_000  # The sequences of a call have its arrival time.
NEARBY = 32
_RANDOM = re.compile(r"[0-9a-f]{12}")


def whole_calls(rows: list[Request]) -> list[Request]:
    rows = sorted(rows, key=lambda row: row.start_ns)
    same_id = grouped(rows, lambda row: (row.id, row.replica, row.labels.get(LEG)) if row.engine_ids else id(row))
    rows = [call for siblings in same_id.values() for call in _sequences_together(siblings)]
    if not any(map(may_be_prefill_leg, rows)):
        return rows
    rows = _legs_together(rows, lambda row: row.id)
    rows = _legs_together(rows, lambda row: tuple(row.engine_ids) if LEG in row.labels and row.engine_ids else id(row))
    return _legs_together(rows, lambda row: row.trace_id or id(row))


def may_be_prefill_leg(row: Request) -> bool:
    """vLLM does not say, but is asked for one token there."""
    return row.labels[LEG] == "prefill" if LEG in row.labels else row.output_tokens == 1


def _are_legs(prefill: Request, decode: Request) -> bool:
    if not may_be_prefill_leg(prefill) or PREFILL_REPLICA in prefill.labels | decode.labels:
        return False
    handover_ns = decode.start_ns - prefill.end_ns
    if LEG in prefill.labels and LEG in decode.labels:
        rooms = {tuple(row.engine_ids) for row in (prefill, decode) if row.engine_ids}
        return decode.labels[LEG] == "decode" and len(rooms) < 2 and handover_ns <= MAX_HANDOVER_NS
    if prefill.prompt_tokens != decode.prompt_tokens or prefill.model != decode.model:
        return False
    elsewhere, goes_on = prefill.replica != decode.replica, decode.output_tokens != 1
    if prefill.id == decode.id:
        in_turn = handover_ns >= -TOGETHER_NS or (elsewhere and prefill.start_ns <= decode.start_ns)
        return (elsewhere or goes_on) and in_turn and handover_ns <= MAX_HANDOVER_NS
    return elsewhere and goes_on and -(prefill.end_ns - prefill.start_ns) / 2 <= handover_ns <= PROMPT_HANDOVER_NS


def _are_sequences(one: Request, other: Request) -> bool:
    """Of one call, given one id. Clients may use an id again, or end theirs in what looks like an index."""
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


def _legs_together(rows: list[Request], key: Callable[[Request], Hashable]) -> list[Request]:
    calls = []
    for related in grouped(rows, key).values():
        related.sort(key=lambda row: row.start_ns)
        pairs = [
            (abs(related[other].start_ns - row.end_ns), position, other)
            for position, row in enumerate(related)
            if may_be_prefill_leg(row)
            for other in range(max(0, position - NEARBY), min(len(related), position + NEARBY))
            if other != position and _are_legs(row, related[other])
        ]
        taken: set[int] = set()
        for _, position, other in sorted(pairs):
            if taken.isdisjoint((position, other)):
                taken |= {position, other}
                calls.append(_both_legs(related[position], related[other]))
        calls += [row for position, row in enumerate(related) if position not in taken]
    return calls


def _both_legs(prefill: Request, decode: Request) -> Request:
    """The user's first token is the decode leg's, so `prefill` lasts through the transfer of the cache."""
    labels = {name: value for name, value in decode.labels.items() if name != LEG}
    return replace(
        decode,
        start_ns=min(prefill.start_ns, decode.start_ns),
        end_ns=max(prefill.end_ns, decode.end_ns),
        outcome=decode.outcome if prefill.outcome == "completed" else prefill.outcome,
        labels=labels | {PREFILL_REPLICA: prefill.replica},
        span_ids=span_ids_of((prefill, decode), decode.trace_id),
        prompt_tokens=decode.prompt_tokens or prefill.prompt_tokens,
        cached_tokens=prefill.cached_tokens,
        arrival_ns=prefill.arrival_ns,
        submitted_ns=prefill.submitted_ns,
        queued_ns=prefill.queued_ns,
        first_scheduled_ns=prefill.first_scheduled_ns,
    )
