"""Puts together an engine's several spans of one call: its sequences, and its prefill and decode legs."""

from collections.abc import Callable, Hashable
from dataclasses import replace

from laggard.records.groups import grouped
from laggard.records.rows import Request

LEG = "leg"  # The label, where a span says which leg it is.
PREFILL_REPLICA = "prefill_replica"
MAX_HANDOVER_NS = 60 * 10**9
NEARBY = 32


def whole_calls(rows: list[Request]) -> list[Request]:
    rows = sorted(rows, key=lambda row: row.start_ns)
    same_id = grouped(rows, lambda row: (row.id, row.replica, row.labels.get(LEG)) if row.engine_ids else id(row))
    rows = [call for siblings in same_id.values() for call in _sequences_together(siblings)]
    rows = _legs_together(rows, lambda row: row.id)
    rows = _legs_together(rows, lambda row: tuple(row.engine_ids) if LEG in row.labels and row.engine_ids else id(row))
    return _legs_together(rows, lambda row: row.trace_id or id(row))


def may_be_prefill_leg(row: Request) -> bool:
    """vLLM does not say, but is asked for one token there."""
    return row.labels[LEG] == "prefill" if LEG in row.labels else row.output_tokens == 1


def are_legs(prefill: Request, decode: Request) -> bool:
    if not may_be_prefill_leg(prefill) or PREFILL_REPLICA in prefill.labels | decode.labels:
        return False
    if LEG in prefill.labels and LEG in decode.labels:
        return decode.labels[LEG] == "decode" and decode.start_ns - prefill.end_ns <= MAX_HANDOVER_NS
    same_prompt = prefill.prompt_tokens == decode.prompt_tokens
    elsewhere = prefill.replica != decode.replica or (prefill.id == decode.id and decode.output_tokens != 1)
    return same_prompt and elsewhere and prefill.start_ns <= decode.start_ns <= prefill.end_ns + MAX_HANDOVER_NS


def _sequences_together(rows: list[Request]) -> list[Request]:
    """Those that do not overlap are calls that used the id again."""
    calls, end_ns = [[rows[0]]], rows[0].end_ns
    for row in rows[1:]:
        if row.start_ns >= end_ns:
            calls.append([])
        calls[-1].append(row)
        end_ns = max(end_ns, row.end_ns)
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
        span_ids=[span for part in parts for span in part.span_ids],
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
        taken: set[int] = set()
        for position, row in enumerate(related):
            nearby = range(max(0, position - NEARBY), min(len(related), position + NEARBY))
            others = (n for n in nearby if n != position and n not in taken and are_legs(row, related[n]))
            if position not in taken and may_be_prefill_leg(row) and (other := next(others, None)) is not None:
                taken |= {position, other}
                calls.append(_both_legs(row, related[other]))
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
        span_ids=prefill.span_ids + decode.span_ids,
        prompt_tokens=decode.prompt_tokens or prefill.prompt_tokens,
        cached_tokens=prefill.cached_tokens,
        arrival_ns=prefill.arrival_ns,
        submitted_ns=prefill.submitted_ns,
        queued_ns=prefill.queued_ns,
        first_scheduled_ns=prefill.first_scheduled_ns,
    )
