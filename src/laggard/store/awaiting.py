"""Finds the requests that await a verdict, by when they were stored. No query holds more than one shift of them."""

from collections.abc import Iterator
from typing import NamedTuple

from laggard.records.summary import TimeRange
from laggard.store import read
from laggard.store.database import Database

SLOT_S = 30
SHIFT_REQUESTS = 50_000
MAX_SECONDS = 50_000
_STORED = "stored >= toDateTime({from_s:Int64}) AND stored < toDateTime({until_s:Int64}) AND e2e_ms IS NOT NULL"

Key = tuple[int, str]  # A request's end and id.


class Shift(NamedTuple):
    """A stretch of the store's clock, which stamps `stored`."""

    from_s: int
    until_s: int


class Second(NamedTuple):
    """One replica's unjudged requests that ended in the same second."""

    replica: str
    requests: int
    first_start_ns: int
    first_end_ns: int
    last_end_ns: int
    stored_s: int  # The earliest.
    waited_share: float  # The most of its time that one of them waited to be served.


def shifts(database: Database, within: Shift) -> Iterator[Shift]:
    """Oldest first, each one slot long or of about SHIFT_REQUESTS. Time in which nothing was stored is left out."""
    sql = f"SELECT intDiv(toInt64(stored), {SLOT_S}) * {SLOT_S} AS slot, count() FROM requests WHERE {_STORED}"
    slots, from_s, requests = database.rows(f"{sql} GROUP BY slot ORDER BY slot", **within._asdict()), None, 0
    for slot_s, count in slots:
        from_s, requests = max(slot_s, within.from_s) if from_s is None else from_s, requests + count
        if requests >= SHIFT_REQUESTS or slot_s == slots[-1][0]:
            yield Shift(from_s, min(slot_s + SLOT_S, within.until_s))
            from_s, requests = None, 0


def seconds(database: Database, shift: Shift) -> list[Second]:
    """In order of time, and at most MAX_SECONDS."""
    waited = "coalesce(first_scheduled_ns, first_chunk_ns, end_ns) - start_ns"
    judged = f"SELECT end_ns, id FROM verdicts WHERE end_ns IN (SELECT end_ns FROM requests WHERE {_STORED})"
    sql = (
        "SELECT replica, count(), min(start_ns), min(end_ns), max(end_ns), toInt64(min(stored)), "
        f"max(({waited}) / greatest(end_ns - start_ns, 1)) FROM requests "
        f"WHERE {_STORED} AND (end_ns, id) NOT IN ({judged}) "
        f"GROUP BY replica, intDiv(end_ns, 1000000000) ORDER BY min(end_ns) LIMIT {MAX_SECONDS}"
    )
    return [Second(*row) for row in database.rows(sql, **shift._asdict())]


def keys(database: Database, shift: Shift, replica: str, ends: TimeRange, limit: int) -> list[Key]:
    """The earliest first. `ends` includes its end, which may be the last nanosecond that there is."""
    ending = "end_ns BETWEEN {start_ns:Int64} AND {end_ns:Int64}"
    chosen = f"{_STORED} AND {ending} AND replica = {{replica:String}}"
    judged = (
        f"SELECT end_ns, id FROM verdicts WHERE {ending} AND end_ns IN (SELECT end_ns FROM requests WHERE {chosen})"
    )
    sql = (
        f"SELECT DISTINCT end_ns, id FROM requests WHERE {chosen} AND (end_ns, id) NOT IN ({judged}) "
        f"ORDER BY end_ns LIMIT {limit:d}"
    )
    return database.rows(sql, replica=replica, **shift._asdict(), **ends._asdict())


def requests(database: Database, replica: str, due: list[Key]) -> bytes:
    """As JSON lines: these, and any that ended between them."""
    sql = (
        f"SELECT {read.columns('requests')} FROM requests "
        "WHERE end_ns BETWEEN {first:Int64} AND {last:Int64} AND replica = {replica:String}"
    )
    return database.json_lines(sql, replica=replica, first=due[0][0], last=due[-1][0])
