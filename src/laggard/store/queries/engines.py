"""Reads what engines said of themselves over time, and how much they served."""

from laggard.records.engines import WORKER
from laggard.records.evidence import described_range
from laggard.records.lives import Life, Served, Work
from laggard.records.rows import TABLES, Process
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.records.times import PROCESS_SILENT, SECOND
from laggard.store import read
from laggard.store.conditions import evenly_spaced
from laggard.store.database import Database
from laggard.store.queries.fragments import bucket_of
from laggard.store.read import Rows

MAX_LIVES = 20_000
MAX_ROWS = 500_000  # Of more, only STRETCHES evenly spaced stretches are read.
STRETCHES = 100
_SAME = ("replica", "host", "process", "pid", "engine", "version", "model", "settings", "labels")  # Throughout a life.


def described(database: Database, time: TimeRange, selection: Selection = read.EVERYTHING) -> list[Process]:
    """The latest row of each process. A short range may fall between two, and a recording may have only one."""
    near = read.latest(database, "processes", time.widened(PROCESS_SILENT, 0), selection)
    return near or read.latest(database, "processes", described_range(time), selection)


def lives(database: Database, time: TimeRange) -> list[Life]:
    """Without workers, which say nothing that their scheduler does not."""
    rows = read.with_copies("processes", time)
    columns = {name: name for name in _SAME} | {
        "t_ns": "min(t_ns)",
        "started_ns": "min(started_ns)",
        "last": "max(t_ns)",
    }
    # An agent's clock is corrected now and then, which moves `started_ns` a little.
    clauses = f"GROUP BY {', '.join(_SAME)}, intDiv(started_ns, {SECOND}) ORDER BY min(t_ns) DESC LIMIT {MAX_LIVES}"
    found = rows.only(f"ended = '' AND NOT startsWith(process, '{WORKER}')").named(database, columns, clauses)
    return [Life(last_ns=row.pop("last"), process=Process(**row)) for row in found]


def served(database: Database, time: TimeRange, selection: Selection, bucket_ns: int = 0) -> dict[int, Served]:
    """By the start of each bucket. Without `bucket_ns`, all is under 0."""
    rows, share = _thinned(database, "requests", time, selection, bucket_ns)
    sums = "count(), sum(prompt_tokens), sum(output_tokens), groupUniqArray(replica), min(start_ns), max(end_ns)"
    columns = f"{_bucket('end_ns', bucket_ns)} AS bucket, {sums}"
    timed, found = rows.only("clock != 'none'"), {}
    for t_ns, *counts, replicas, first_ns, last_ns in timed.query(database, columns, "GROUP BY bucket"):
        requests, prompt, output = (count and round(count / share) for count in counts)
        found[t_ns] = Served(requests, prompt, output, set(replicas), first_ns, last_ns, sampled=share < 1)
    return found


def work(database: Database, time: TimeRange, selection: Selection, bucket_ns: int = 0) -> list[dict[int, Work]]:
    """For each engine, by bucket as in `served`. Scrapes stand in for a replica that has no steps."""
    stepped = _stepped(database, time, selection, bucket_ns)
    known = {replica for replica, _ in stepped}
    scraped = _scraped(database, time, selection, bucket_ns)
    return [*stepped.values(), *(own for replica, own in scraped.items() if replica not in known)]


def _stepped(
    database: Database, time: TimeRange, selection: Selection, bucket_ns: int
) -> dict[tuple[str, str], dict[int, Work]]:
    rows, share = _thinned(database, "steps", time, selection, bucket_ns)
    # With async scheduling, steps overlap.
    sums = _sums("start_ns", "end_ns", f"intervalLengthSum(start_ns, end_ns) / {share}", "toFloat64(end_ns - start_ns)")
    columns = f"{_bucket('start_ns', bucket_ns)} AS bucket, scheduler, {sums}"
    found: dict[tuple[str, str], dict[int, Work]] = {}
    for t_ns, scheduler, replica, *figures in rows.query(database, columns, "GROUP BY bucket, scheduler, replica"):
        own = found.setdefault((replica, scheduler), {})[t_ns] = Work(replica, *figures)
        own.sampled = share < 1
    return found


def _scraped(database: Database, time: TimeRange, selection: Selection, bucket_ns: int) -> dict[str, dict[int, Work]]:
    length_ns = bucket_ns or "(max(t_ns) - min(t_ns))"
    sums = _sums("t_ns", "t_ns", f"avg(assumeNotNull(running) > 0) * {length_ns}", "(assumeNotNull(running) > 0)")
    rows = read.chosen("gauges", time, selection).only("running IS NOT NULL")
    found: dict[str, dict[int, Work]] = {}
    columns = f"{_bucket('t_ns', bucket_ns)} AS bucket, {sums}"
    for t_ns, replica, *figures in rows.query(database, columns, "GROUP BY bucket, replica"):
        found.setdefault(replica, {})[t_ns] = Work(replica, *figures)
    return found


def _thinned(
    database: Database, table: str, time: TimeRange, selection: Selection, bucket_ns: int
) -> tuple[Rows, float]:
    """With the share of the time that they cover. Stretches of time, unlike single rows, spare the store the rest."""
    rows, (count, first_ns, last_ns) = read.chosen(table, time, selection), read.extent(database, table, time)
    if count <= MAX_ROWS:
        return rows, 1
    share, column = MAX_ROWS / count, TABLES[table].time
    every_ns = max(bucket_ns or (last_ns - first_ns) // STRETCHES, 1)
    starts_ns = range(first_ns - first_ns % every_ns, last_ns + 1, every_ns)
    return rows.only(evenly_spaced(column, starts_ns, int(share * every_ns))), share


def _sums(start_ns: str, end_ns: str, busy_ns: str, weight: str) -> str:
    """The fields of `Work`."""
    means = (f"(sum(ifNull({it}, 0) * {weight}), sum(({it} IS NOT NULL) * {weight}))" for it in ("running", "kv_usage"))
    peaks = "max(running), max(waiting), max(kv_usage)"
    return f"replica, min({start_ns}), max({end_ns}), {busy_ns}, {', '.join(means)}, {peaks}"


def _bucket(t_ns: str, bucket_ns: int) -> str:
    return bucket_of(t_ns, bucket_ns) if bucket_ns else "toInt64(0)"
