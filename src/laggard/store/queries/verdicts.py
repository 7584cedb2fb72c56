"""Reads a range's verdicts: the slowest, all if they are few, or a sample. Counts the requests that have none."""

import math
from itertools import accumulate, pairwise

from laggard.records.objectives import MAX_DIAGNOSED
from laggard.records.rows import Request, Verdict
from laggard.records.selection import Selection
from laggard.records.summary import ALL_UP_TO, SLOWEST, TimeRange
from laggard.records.times import MINUTE, SECOND
from laggard.records.verdicts import DIVIDED
from laggard.store import estimators, read
from laggard.store.database import Database
from laggard.store.read import Rows


def slowest_requests(database: Database, time: TimeRange, limit: int, selection: Selection) -> list[Request]:
    """Of every outcome, judged or not."""
    return read.chosen("requests", time, selection).only("e2e_ms IS NOT NULL").first(database, "e2e_ms DESC, id", limit)


def count_unjudged(database: Database, time: TimeRange, selection: Selection) -> tuple[int, int | None]:
    """How many requests have no verdict, and when the last request ended."""
    due = read.chosen("requests", time, selection).only("e2e_ms IS NOT NULL")
    [(requests, last_ns)] = due.query(database, "count(), maxOrNull(end_ns)")
    return max(0, requests - read.chosen("verdicts", time, selection).count(database)), last_ns


def without_newest(database: Database, time: TimeRange, selection: Selection, now_ns: int) -> TimeRange | None:
    """Up to the first request whose verdict is still on its way. None if none is, or if that leaves nothing."""
    newest = TimeRange(max(time.start_ns, now_ns - JUDGED_WITHIN_NS), time.end_ns)
    judged = read.chosen("verdicts", newest).sql("end_ns, id")
    waiting = read.chosen("requests", newest, selection).completed().only(f"(end_ns, id) NOT IN ({judged})")
    [first_ns] = waiting.column(database, "minOrNull(end_ns)")
    return time._replace(end_ns=first_ns) if first_ns and first_ns > time.start_ns else None


JUDGED_WITHIN_NS = 20 * SECOND  # A collector that keeps up has judged a request by then.
SAMPLE_ROWS = 3000  # From the tail, and as many from the rest.
QUICK_SAMPLE_ROWS = 1500
THINNED_FROM_ROWS = 300_000  # In the range, whatever the filters, which save no reading.
MIN_STORED_ROWS = 6000  # Fewer say too little of their slowest 1%.
THINNED_ROWS = 150_000  # Its slowest 2% fill a sample.
QUICK_THINNED_ROWS = 60_000
USUAL_NS = 15 * MINUTE  # Before a range: the time that shows who usually sends what.
STORED_DEPTH = 4  # `verdict_sample` holds one verdict in 2 to this power.
_TOTALS = [total for total, _ in DIVIDED.values()]

Weighted = list[tuple[Verdict, int]]


def every_verdict(time: TimeRange, selection: Selection) -> Rows:
    """On completed requests."""
    return read.chosen("verdicts", time, selection).completed()


def even_sample(database: Database, time: TimeRange, selection: Selection) -> list[Verdict]:
    """Those with the lowest lots, as for files."""
    return thinned(database, time, selection, QUICK_THINNED_ROWS).first(database, "intHash64(end_ns)", MAX_DIAGNOSED)


def just_before(database: Database, time: TimeRange, selection: Selection) -> list[tuple[Verdict, float]]:
    before = TimeRange(time.start_ns, time.start_ns).widened(USUAL_NS, 0)
    if not (count := every_verdict(before, selection).count(database)):
        return []
    sample = even_sample(database, before, selection)
    return [(verdict, count / len(sample)) for verdict in sample]


def thinned(database: Database, time: TimeRange, selection: Selection, to_rows: int, least_rows: int = 0) -> Rows:
    """For a large range, from the stored sample: `to_rows` to twice that, or as many as it has."""
    rows = every_verdict(time, selection)
    if read.size(database, "verdicts", time) < THINNED_FROM_ROWS:
        return rows
    if (stored := rows.in_table("verdict_sample").count(database)) < max(least_rows, MIN_STORED_ROWS):
        return rows
    return stored_sample(rows, halvings=max(0, int(math.log2(stored / to_rows))))


def stored_sample(verdicts: Rows, halvings: int) -> Rows:
    depth = STORED_DEPTH + halvings
    return Rows("verdict_sample", verdicts.where, verdicts.parameters, 1 << depth).only(f"depth >= {depth}")


def weighted_sample(database: Database, time: TimeRange, selection: Selection) -> Weighted:
    """Its weights add up to the number of verdicts, which shows how many requests have none."""
    every, rows = every_verdict(time, selection), thinned(database, time, selection, THINNED_ROWS, THINNED_ROWS // 2)
    sample = _tail_heavy(database, rows, every, SAMPLE_ROWS, ALL_UP_TO)
    if all(weight == 1 for _, weight in sample):
        return sample
    # The report lists these by name, so each stands for itself alone.
    named = {(row.end_ns, row.id): row for row in every.first(database, "latency_ms DESC, id", SLOWEST)}
    others = [(row, weight) for row, weight in sample if (row.end_ns, row.id) not in named]
    weighted = _adding_up_to(others, sum(weight for _, weight in sample) - len(named))
    return sorted([*weighted, *((row, 1) for row in named.values())], key=lambda pair: (pair[0].end_ns, pair[0].id))


def quick_sample(database: Database, time: TimeRange, selection: Selection) -> Weighted:
    every, rows = every_verdict(time, selection), thinned(database, time, selection, QUICK_THINNED_ROWS)
    return _tail_heavy(database, rows, every, SAMPLE_ROWS if rows.weight == 1 else QUICK_SAMPLE_ROWS)


def _tail_heavy(database: Database, rows: Rows, every: Rows, size: int, all_up_to: int = 0) -> Weighted:
    """About `size` rows from the slowest 2% by any metric, and as many from the rest. They stand for `every` row."""
    in_order = f"ORDER BY end_ns, id LIMIT {max(6 * size, all_up_to)}"
    levels = ", ".join(estimators.exact(0.98, total) for total in _TOTALS)
    [(count, *levels_ms)] = rows.query(database, f"count(), {levels}")
    total = every.count(database) if rows.weight > 1 else count
    if count <= max(2 * size, all_up_to):
        return _adding_up_to([(row, rows.weight) for row in rows.records(database, in_order)], total)
    edges = {name: ms for name, ms in zip(_TOTALS, levels_ms, strict=True) if ms is not None}
    in_tail = " OR ".join(f"ifNull({name} > {ms}, 0)" for name, ms in edges.items())
    tail = rows.only(in_tail).count(database)
    of_tail, of_rest = (max(1, -(-stratum // size)) for stratum in (tail, count - tail))

    def weight(row: Verdict) -> int:
        return rows.weight * (of_tail if any((getattr(row, name) or 0) > ms for name, ms in edges.items()) else of_rest)

    drawn = rows.only(f"cityHash64(end_ns, id) % if({in_tail}, {of_tail}, {of_rest}) = 0")
    return _adding_up_to([(row, weight(row)) for row in drawn.records(database, in_order)], total)


def _adding_up_to(sample: Weighted, total: int) -> Weighted:
    """Takes the luck of the draw out of the sum. A row that stands only for itself keeps its weight of 1."""
    others = list(accumulate(weight - 1 for _, weight in sample))
    if not others or not others[-1]:
        return sample
    scale = max(0, total - len(sample)) / others[-1]
    steps = pairwise(round(so_far * scale) for so_far in [0, *others])
    return [(row, 1 + upto - since) for (row, _), (since, upto) in zip(sample, steps, strict=True)]
