"""What the silence rules ask: when each engine and scrape was last seen, on its agent's clock."""

from typing import NamedTuple

from laggard.records.endings import ENGINE_EXITED, WORST_FIRST
from laggard.records.rows import PROXY
from laggard.records.summary import TimeRange
from laggard.records.times import DAY, MINUTE, SECOND
from laggard.store import read
from laggard.store.database import Database
from laggard.store.queries.fragments import bucket_of

TOGETHER_NS = 5 * SECOND  # Processes that end this close to each other have one ending.


class Engine(NamedTuple):
    replica: str
    agent: str  # The one that last told of it.
    alive_ns: int  # When it was last seen to run.
    started_ns: int
    ending: str = ""  # The latest, even if it has started again since. One of `records.endings`.
    ended_ns: int = 0


class Scrape(NamedTuple):
    replica: str
    last_ns: int
    last_gap_ns: int  # Between its last two readings.
    busy: int  # Requests that it last said were open.


class Failures(NamedTuple):
    total: int
    cut_off: int  # They were open when their process exited.


class SpanMinute(NamedTuple):
    t_ns: int
    replica: str
    requests: int


def engines(database: Database, stored_since_ns: int) -> list[Engine]:
    """An engine is judged by its API server if it has one, since vLLM kills its other processes even as it stops."""
    sql = f"""
        SELECT replica, maxIf(t_ns, ended = ''), argMax(ifNull(started_ns, t_ns), t_ns),
            arraySlice(arrayReverseSort(groupArrayIf((t_ns, toString(ended)), ended != '')), 1, 64)
        FROM processes_rows
        WHERE stored >= {stored_since_ns // SECOND:d} AND t_ns >= {stored_since_ns - DAY:d}
            AND NOT imported AND recording = '' AND process != '{PROXY}'
        GROUP BY replica, process = 'api' AS is_api ORDER BY is_api DESC LIMIT 1 BY replica"""
    rows = database.rows(sql)
    # A process is stamped with the time of its agent's heartbeat.
    sql = "SELECT t_ns, agent FROM agents_rows WHERE t_ns IN {times:Array(Int64)}"
    agent_at = dict(database.rows(sql, times=[alive_ns for _, alive_ns, *_ in rows])) if rows else {}
    found = []
    for replica, alive_ns, started_ns, endings in rows:
        ended_ns = endings[0][0] if endings else 0
        last = {ending for t_ns, ending in endings if ended_ns - t_ns <= TOGETHER_NS}
        ending = next((each for each in WORST_FIRST if each in last), "")
        found.append(Engine(replica, agent_at.get(alive_ns, ""), alive_ns, started_ns, ending, ended_ns))
    return found


def scrapes(database: Database, time: TimeRange) -> list[Scrape]:
    columns = "replica, groupArraySorted(2)(-t_ns), argMax(ifNull(running, 0) + ifNull(waiting, 0), t_ns)"
    live = read.chosen("gauges", time).only("NOT imported")
    rows = live.query(database, columns, "GROUP BY replica HAVING count() > 1")
    return [Scrape(replica, -last, before - last, busy) for replica, (last, before), busy in rows]


def failures(database: Database, time: TimeRange, replica: str) -> Failures:
    failed = read.chosen("requests", time).of_replica(replica).only("outcome = 'failed'")
    return Failures(*failed.query(database, f"count(), countIf(finish_reason = '{ENGINE_EXITED}')")[0])


def span_minutes(database: Database, time: TimeRange) -> list[SpanMinute]:
    traced = read.chosen("requests", time).only("hasAny(sources, ['spans', 'app']) AND NOT imported")
    rows = traced.query(database, f"{bucket_of('end_ns', MINUTE)}, replica, count()", "GROUP BY 1, 2 ORDER BY 1")
    return [SpanMinute(*row) for row in rows]
