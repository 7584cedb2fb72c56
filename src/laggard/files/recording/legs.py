"""Joins the legs of calls that came apart, as in the exports of two engines that each had a collector of its own."""

from laggard.files.recording.index import Index
from laggard.records.rows import Records
from laggard.sources.join.records import awaits_a_leg, join_records


def join_legs(index: Index) -> None:
    apart = [each for block in index.blocks(["requests"]) for each in block.requests if awaits_a_leg(each)]
    held = {
        each.prefill_row_ns for block in index.blocks(["requests"]) for each in block.requests if not awaits_a_leg(each)
    }
    legs = (leg for block in index.blocks(["legs"], context=True) for leg in block.legs if leg.end_ns not in held)
    records = Records(requests=apart, legs=list(legs))
    join_records(records)
    kept = {(each.end_ns, each.id): each for each in records.requests}
    changed = [each for each in apart if kept.get((each.end_ns, each.id)) != each]
    # A stored verdict is of one leg alone.
    for table in ("requests", "verdicts"):
        index.remove(table, changed)
    index.add("requests", ((each, False) for each in records.requests))
    index.add("legs", ((leg, True) for leg in records.legs))
