"""What the silence rules ask: who was heard, and when."""

from typing import Any, Literal, NamedTuple

from laggard.records.summary import TimeRange
from laggard.store import read
from laggard.store.alerts import stored_promptly
from laggard.store.database import Database

Kind = Literal["agent", "engine", "scrape"]
_MINUTE_NS = 60 * 10**9


class Heard(NamedTuple):
    kind: Kind
    name: str  # Of the agent or the replica.
    agent: str  # The one that last told of it.
    silent_ns: int  # By the store's clock, so that the sender's does not matter.
    lived_ns: int
    last_gap_ns: int  # Between its last two rows.
    busy: int  # Requests that it last said were open.


class SpanMinute(NamedTuple):
    t_ns: int
    replica: str
    requests: int


def heard(database: Database, time: TimeRange) -> list[Heard]:
    def last(table: str, name: str, busy: str, first_ns: str = "t_ns", chosen: str = "1") -> list[Any]:
        # An import is stored all at once, which HAVING leaves out.
        sql = f"""
            SELECT {name}, groupArraySorted(2)(-t_ns), toInt64(now() - max(stored)), min({first_ns}),
                argMax({busy}, t_ns)
            FROM {table} WHERE {read.within(table)} AND {stored_promptly("t_ns")} AND {chosen}
            GROUP BY {name} HAVING max(stored) > min(stored)"""
        return database.rows(sql, **time._asdict())

    if not (agents := last("agents", "agent", "running")):
        return []
    kinds: dict[Kind, list[Any]] = {
        "agent": agents,
        "engine": last(
            "processes", "replica", "0", "ifNull(started_ns, t_ns)", "process != 'proxy' AND recording = ''"
        ),
        "scrape": last("gauges", "replica", "ifNull(running, 0) + ifNull(waiting, 0)"),
    }
    names, found = {name for name, *_ in agents}, []
    for kind, rows in kinds.items():
        for name, negated_ns, silent_s, first_ns, busy in rows:
            last_ns, before_ns = -negated_ns[0], -negated_ns[-1]
            # A scraper may add an address to its agent's name.
            agent = max(names & {name, name.rpartition("@")[0]}, default="") or _beating_at(database, last_ns)
            found.append(Heard(kind, name, agent, silent_s * 10**9, last_ns - first_ns, last_ns - before_ns, busy))
    return found


def _beating_at(database: Database, t_ns: int) -> str:
    """A process is stamped with the time of its agent's heartbeat."""
    return str(database.rows("SELECT max(agent) FROM agents WHERE t_ns = {t_ns:Int64}", t_ns=t_ns)[0][0])


def failures(database: Database, time: TimeRange, replica: str) -> int:
    chosen = f"{read.within('requests')} AND replica = {{replica:String}} AND outcome = 'failed'"
    return int(database.rows(f"SELECT count() FROM requests WHERE {chosen}", replica=replica, **time._asdict())[0][0])


def span_minutes(database: Database, time: TimeRange) -> list[SpanMinute]:
    sql = (
        f"SELECT intDiv(end_ns, {_MINUTE_NS}) * {_MINUTE_NS}, replica, count() FROM requests "
        f"WHERE {read.within('requests')} AND hasAny(sources, ['spans', 'app']) AND {stored_promptly('end_ns')} "
        "GROUP BY 1, 2 ORDER BY 1"
    )
    return [SpanMinute(*row) for row in database.rows(sql, **time._asdict())]
