"""A call whose prefill and decode ran on separate engines.

Its row is that of its decode leg, begun earlier, with the marks of its prefill leg. The prefill leg's own row is in
`legs`. Each engine's evidence and verdicts are of the legs as that engine saw them.
"""

from dataclasses import replace

from laggard.records.latency import last_attempt_ns
from laggard.records.rows import OF_PREFILL_LEG, Request, Verdict

LegName = tuple[int | None, str, str]  # The end, id and replica of a prefill leg's row, or of the verdict on it.


def has_legs(request: Request) -> bool:
    return request.prefill_start_ns is not None


def lacks_decode_leg(request: Request) -> bool:
    return has_legs(request) and request.decode_start_ns is None


def leg_name(leg: Request | Verdict) -> LegName:
    return leg.end_ns, leg.id, leg.replica


def prefill_leg_name(call: Request) -> LegName:
    return call.prefill_row_ns, call.prefill_id, call.prefill_replica


def is_on_a_prefill_leg(verdict: Verdict) -> bool:
    """As against the verdict on a call that had no other leg."""
    return verdict.leg == "prefill" and verdict.prefill_ms is None


def prefill_time_ns(call: Request) -> tuple[int, int]:
    """From when to when the call waited for its prefill leg.

    A router may send both legs at once. The decode leg then answers for the time from the prefill leg's token.
    """
    until_ns = call.prefill_end_ns or call.end_ns
    if call.decode_start_ns is not None and call.decode_start_ns < until_ns:
        until_ns = call.prefill_token_ns or until_ns
    began_ns = last_attempt_ns(call)
    until_ns = max(began_ns, min(filter(None, (until_ns, call.first_token_ns, call.first_chunk_ns, call.end_ns))))
    return min(max(call.prefill_start_ns or began_ns, began_ns), until_ns), until_ns


def decode_leg(call: Request) -> Request:
    """The rest of the call, with the way from one engine to the other. What was cached was the prefill leg's."""
    _, start_ns = prefill_time_ns(call)
    leg = replace(call, start_ns=start_ns, leg="decode", attempt_ns=None, cached_tokens=None)
    for name in OF_PREFILL_LEG:
        setattr(leg, name, None)
    return leg


def own_rows(call: Request) -> list[Request]:
    """Each leg from its arrival to its end, as far as the call's row tells of it."""
    if call.prefill_start_ns is None:
        return []
    token_ns, end_ns = call.prefill_token_ns, call.prefill_end_ns or call.end_ns
    prefill = Request(call.prefill_id, call.prefill_start_ns, end_ns, replica=call.prefill_replica, leg="prefill")
    prefill.submitted_ns = prefill.queued_ns = call.prefill_submitted_ns
    prefill.first_scheduled_ns = call.prefill_scheduled_ns
    prefill.first_token_ns = prefill.last_token_ns = token_ns
    if token_ns is None:
        prefill.outcome = call.outcome
    if call.decode_start_ns is None:
        return [prefill]
    return [prefill, replace(decode_leg(call), start_ns=min(call.decode_start_ns, call.end_ns))]


def as_its_engine_saw(request: Request) -> list[Request]:
    """As its own replica saw it. That of a call without a decode leg saw only a prefill leg."""
    return [] if lacks_decode_leg(request) else [decode_leg(request) if has_legs(request) else request]
