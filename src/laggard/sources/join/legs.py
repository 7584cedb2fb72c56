"""Finds the prefill and the decode leg of each call, and makes one row of the two."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace

from laggard.records.groups import grouped
from laggard.records.latency import handed_over_ns
from laggard.records.legs import has_legs
from laggard.records.rows import NO_DECODE_LEG, Request
from laggard.sources.join.merge import UNIQUE_FROM_CHARS, all_sources
from laggard.sources.join.parts import NEARBY, TOGETHER_NS
from laggard.sources.spans import span_ids_of

MAX_HANDOVER_NS = 60 * 10**9  # Unless the legs share a key that is too long to be used twice.
PROMPT_HANDOVER_NS = 10**9  # Where nothing but its timing says that a call is a decode leg.
_SHARED: tuple[Callable[[Request], Hashable], ...] = (  # The surest first.
    lambda row: row.leg_key,
    lambda row: row.id,
    lambda row: row.trace_id,
)
_OF_THE_CALL = (  # What a prefill leg knows that holds for its call.
    *("observer", "sources", "clock", "replica", "model", "route", "tenant", "labels", "engine", "adapter", "leg_key"),
    *("trace_id", "parent_span_id", "span_ids", "prompt_tokens", "request_bytes"),
)


def may_be_prefill_leg(row: Request) -> bool:
    """vLLM's spans name no leg, but a prefill leg is asked for only one token."""
    return row.leg == "prefill" if row.leg else row.output_tokens == 1 and _may_be_a_leg(row)


def _may_be_a_leg(row: Request) -> bool:
    return bool(row.leg) or (row.sources == ["spans"] and not has_legs(row))


def pairs(rows: Sequence[Request]) -> Iterator[tuple[int, int]]:
    """The positions of each call's prefill leg and decode leg."""
    if not any(map(may_be_prefill_leg, rows)):
        return
    left = sorted((n for n, row in enumerate(rows) if _may_be_a_leg(row)), key=lambda n: rows[n].start_ns)
    for shared in _SHARED:
        sharing = grouped(((shared(rows[n]), n) for n in left), lambda pair: pair[0])
        taken: set[int] = set()
        for related in ([n for _, n in each] for key, each in sharing.items() if key):
            is_one_call = sum(may_be_prefill_leg(rows[n]) for n in related) == 1
            candidates = [
                (_misfit(rows[prefill], rows[decode], is_one_call), prefill, decode)
                for place, prefill in enumerate(related)
                if may_be_prefill_leg(rows[prefill])
                for decode in related[max(0, place - NEARBY) : place + NEARBY]
                if decode != prefill and _are_legs(rows[prefill], rows[decode])
            ]
            for _, prefill, decode in sorted(candidates):
                if taken.isdisjoint((prefill, decode)):
                    taken |= {prefill, decode}
                    yield prefill, decode
        left = [n for n in left if n not in taken]


def _misfit(prefill: Request, decode: Request, is_one_call: bool) -> tuple[bool, int]:
    """Orders the pairs that share something. Of two tries of a leg, the one that answered is the call's.

    A router sends the decode leg with the prefill leg or right after it, and no answer comes before its cause.
    """
    is_another_try = prefill.outcome == "failed" if decode.outcome == "completed" else is_one_call
    apart_ns = min(abs(decode.start_ns - sent_ns) for sent_ns in (prefill.start_ns, prefill.end_ns))
    return is_another_try, apart_ns + _clock_ahead_ns(prefill, decode)


def _are_legs(prefill: Request, decode: Request) -> bool:
    if decode.leg == "prefill":
        return False
    handover_ns = decode.start_ns - prefill.end_ns
    is_near = handover_ns <= MAX_HANDOVER_NS and prefill.start_ns - decode.end_ns <= MAX_HANDOVER_NS
    if prefill.leg_key and decode.leg_key:
        return prefill.leg_key == decode.leg_key and (is_near or len(prefill.leg_key) >= UNIQUE_FROM_CHARS)
    if prefill.leg and decode.leg:
        return is_near
    if prefill.prompt_tokens != decode.prompt_tokens or prefill.model != decode.model:
        return False
    elsewhere, goes_on = prefill.replica != decode.replica, decode.output_tokens != 1
    if prefill.id == decode.id:
        in_turn = handover_ns >= -TOGETHER_NS or (elsewhere and prefill.start_ns <= decode.start_ns)
        return (elsewhere or goes_on) and in_turn and is_near
    return elsewhere and goes_on and -(prefill.end_ns - prefill.start_ns) / 2 <= handover_ns <= PROMPT_HANDOVER_NS


def both_legs(prefill: Request, decode: Request) -> Request:
    """The user gets the decode leg's output, under its id."""
    start_ns, ahead_ns = decode.arrival_ns or decode.start_ns, _clock_ahead_ns(prefill, decode)
    ended_by = prefill if decode.outcome != "completed" and prefill.outcome == "failed" else decode
    call = replace(
        decode,
        start_ns=min(prefill.start_ns - ahead_ns, decode.start_ns),
        decode_start_ns=start_ns,
        outcome=ended_by.outcome,
        finish_reason=ended_by.finish_reason,
        sources=all_sources((prefill, decode)),
        span_ids=span_ids_of((prefill, decode), decode.trace_id),
        tenant=decode.tenant or prefill.tenant,
        prompt_tokens=decode.prompt_tokens or prefill.prompt_tokens,
    )
    return _with_prefill_leg(call, prefill, ahead_ns)


def without_decode_leg(prefill: Request) -> Request:
    """Its one token reached nobody, so the call has no output, and did not complete."""
    call = Request(prefill.id, prefill.start_ns, prefill.end_ns, prefill.outcome, finish_reason=prefill.finish_reason)
    for name in _OF_THE_CALL:
        setattr(call, name, getattr(prefill, name))
    if prefill.outcome == "completed":
        call.outcome, call.finish_reason = "cancelled", NO_DECODE_LEG
    else:
        call.http_status = prefill.http_status
    return _with_prefill_leg(call, prefill, 0)


def _clock_ahead_ns(prefill: Request, decode: Request) -> int:
    """The least by which the prefill leg's clock must be ahead, for nothing to come before its cause."""
    caused_ns = min(filter(None, (decode.first_token_ns, decode.first_chunk_ns)), default=None)
    if decode.leg_key in prefill.engine_ids:  # Only the prefill leg's answer could tell the router that key.
        caused_ns = decode.arrival_ns or decode.start_ns
    if caused_ns is None or prefill.first_token_ns is None:
        return 0
    return min(max(0, prefill.first_token_ns - caused_ns), prefill.start_ns)


def _with_prefill_leg(call: Request, leg: Request, ahead_ns: int) -> Request:
    def moved(t_ns: int | None) -> int | None:
        return None if t_ns is None else max(0, t_ns - ahead_ns)

    return replace(
        call,
        leg="",
        cached_tokens=leg.cached_tokens,
        prefill_replica=leg.replica,
        prefill_id=leg.id,
        prefill_row_ns=leg.end_ns,
        prefill_start_ns=moved(leg.start_ns),
        prefill_submitted_ns=moved(handed_over_ns(leg)),
        prefill_scheduled_ns=moved(leg.first_scheduled_ns),
        prefill_token_ns=moved(leg.first_token_ns),
        prefill_end_ns=moved(leg.end_ns),
    )
