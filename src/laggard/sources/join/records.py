"""Joins the requests of some files, all at once."""

from laggard.records.legs import has_legs, lacks_decode_leg, leg_name, prefill_leg_name
from laggard.records.rows import Records, Request
from laggard.sources.join.match import calls
from laggard.sources.join.merge import Seen, merge


def awaits_a_leg(request: Request) -> bool:
    return bool(request.leg) or (lacks_decode_leg(request) and request.observer == "server")


def join_records(records: Records) -> None:
    """In place. A prefill leg that is in no call is offered to the decode legs, and otherwise stays what it was."""
    legs = {leg_name(leg): leg for leg in records.legs}
    held = {prefill_leg_name(each): each for each in records.requests if has_legs(each)}
    free = {name: leg for name, leg in legs.items() if name not in held or awaits_a_leg(held[name])}
    rows = [each for each in records.requests if not (has_legs(each) and prefill_leg_name(each) in free)]
    traces, joined = {(trace.end_ns, trace.id): trace for trace in records.traces}, []
    for call in calls([*(Seen(row, traces.get((row.end_ns, row.id))) for row in rows), *map(Seen, free.values())]):
        seen = merge(call.views)
        if call.prefill_leg:
            legs[name := leg_name(call.prefill_leg)] = call.prefill_leg
            # Its decode leg may have ended after these files do.
            if name in free and name not in held and awaits_a_leg(seen.request):
                continue
        joined.append(seen)
    records.requests = [seen.request for seen in joined]
    records.traces = [seen.trace for seen in joined if seen.trace]
    records.legs = list(legs.values())
