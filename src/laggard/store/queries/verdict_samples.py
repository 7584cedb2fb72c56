"""Reads a range's verdicts: all if they are few, and otherwise a sample."""

import math
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from laggard.records.rows import Verdict
from laggard.records.selection import Selection
from laggard.records.summary import ALL_UP_TO, SLOWEST, TimeRange
from laggard.records.verdicts import DIVIDED
from laggard.store import read
from laggard.store.database import Database
from laggard.store.queries.verdicts import slowest_verdicts

SAMPLE_ROWS = 3000  # From the tail, and as many from the rest.
QUICK_SAMPLE_ROWS = 1500
THINNED_FROM_ROWS = 300_000  # In the range, whatever the filters, which save no reading.
MIN_STORED_ROWS = 6000  # Fewer say too little of their slowest 1%.
THINNED_ROWS = 150_000  # Its slowest 2% fill a sample.
QUICK_THINNED_ROWS = 60_000
STORED_DEPTH = 4  # `verdict_sample` holds one verdict in 2 to this power.
_TOTALS = [total for total, _ in DIVIDED.values()]
_COMPLETED = "outcome = 'completed'"

Weighted = list[tuple[Verdict, int]]


class Rows(NamedTuple):
    """The completed requests' verdicts, or an even share of them."""

    table: str
    where: str
    parameters: dict[str, Any]
    weight: int = 1


def every_verdict(time: TimeRange, selection: Selection) -> Rows:
    where, parameters = read.chosen("verdicts", time, selection)
    return Rows("verdicts", f"{where} AND {_COMPLETED}", parameters)


def thinned(database: Database, time: TimeRange, selection: Selection, to_rows: int, least_rows: int = 0) -> Rows:
    """For a large range, from the stored sample: `to_rows` to twice that, or as many as it has."""
    rows = every_verdict(time, selection)
    if read.size(database, "verdicts", time) < THINNED_FROM_ROWS:
        return rows
    [(stored,)] = database.rows(f"SELECT count() FROM verdict_sample WHERE {rows.where}", **rows.parameters)
    if stored < max(least_rows, MIN_STORED_ROWS):
        return rows
    depth = STORED_DEPTH + max(0, int(math.log2(stored / to_rows)))
    return Rows("verdict_sample", f"{rows.where} AND depth >= {depth}", rows.parameters, 1 << depth)


def weighted_sample(database: Database, time: TimeRange, selection: Selection) -> Weighted:
    """Its weights add up to the number of verdicts, which shows how many requests have none."""
    rows = thinned(database, time, selection, THINNED_ROWS, THINNED_ROWS // 2)
    sample = _tail_heavy(database, rows, every_verdict(time, selection), SAMPLE_ROWS, ALL_UP_TO)
    if all(weight == 1 for _, weight in sample):
        return sample
    # The report lists these by name, so each stands for itself alone.
    named = {(row.end_ns, row.id): row for row in slowest_verdicts(database, time, SLOWEST, selection, _COMPLETED)}
    others = [(row, weight) for row, weight in sample if (row.end_ns, row.id) not in named]
    weighted = _adding_up_to(others, sum(weight for _, weight in sample) - len(named))
    return sorted([*weighted, *((row, 1) for row in named.values())], key=lambda pair: (pair[0].end_ns, pair[0].id))


def quick_sample(database: Database, time: TimeRange, selection: Selection) -> Weighted:
    rows = thinned(database, time, selection, QUICK_THINNED_ROWS)
    return _tail_heavy(
        database, rows, every_verdict(time, selection), SAMPLE_ROWS if rows.weight == 1 else QUICK_SAMPLE_ROWS
    )


def _tail_heavy(database: Database, rows: Rows, every: Rows, size: int, all_up_to: int = 0) -> Weighted:
    """About `size` rows from the slowest 2% by any metric, and as many from the rest. They stand for `every` row."""
    source = f"FROM {rows.table} WHERE {rows.where}"

    def select(condition: str) -> list[Verdict]:
        clauses = f"WHERE {rows.where} AND {condition} ORDER BY end_ns, id LIMIT {max(6 * size, all_up_to)}"
        return read.select_from(database, rows.table, "verdicts", clauses, **rows.parameters)

    levels = ", ".join(f"quantileDD(0.01, 0.98)({total})" for total in _TOTALS)
    [(count, *levels_ms)] = database.rows(f"SELECT count(), {levels} {source}", **rows.parameters)
    total = count
    if rows.weight > 1:
        [(total,)] = database.rows(f"SELECT count() FROM {every.table} WHERE {every.where}", **every.parameters)
    if count <= max(2 * size, all_up_to):
        whole = [(row, rows.weight) for row in select("1")]
        return _adding_up_to(whole, total) if rows.weight > 1 else whole
    edges = {name: ms for name, ms in zip(_TOTALS, levels_ms, strict=True) if ms is not None}
    in_tail = " OR ".join(f"ifNull({name} > {ms}, 0)" for name, ms in edges.items())
    [(tail,)] = database.rows(f"SELECT count() {source} AND ({in_tail})", **rows.parameters)
    of_tail, of_rest = (max(1, -(-stratum // size)) for stratum in (tail, count - tail))

    def weight(row: Verdict) -> int:
        return rows.weight * (of_tail if any((getattr(row, name) or 0) > ms for name, ms in edges.items()) else of_rest)

    sample = select(f"cityHash64(end_ns, id) % if({in_tail}, {of_tail}, {of_rest}) = 0")
    return _adding_up_to([(row, weight(row)) for row in sample], total)


def _adding_up_to(sample: Weighted, total: int) -> Weighted:
    """Takes the luck of the draw out of the sum. A row that stands only for itself keeps its weight of 1."""
    others = list(accumulate(weight - 1 for _, weight in sample))
    if not others or not others[-1]:
        return sample
    scale = max(0, total - len(sample)) / others[-1]
    steps = pairwise(round(so_far * scale) for so_far in [0, *others])
    return [(row, 1 + upto - since) for (row, _), (since, upto) in zip(sample, steps, strict=True)]
