"""What the silence rules ask: who was heard, and when."""

from collections.abc import Iterable
from itertools import combinations
from typing import Literal, NamedTuple

from laggard.records.groups import grouped
from laggard.records.summary import TimeRange
from laggard.records.times import MINUTE
from laggard.store import read
from laggard.store.database import Database

Kind = Literal["agent", "engine", "scrape"]
TOGETHER_S = 5  # Agents of one name that were heard side by side for this long are on one engine's hosts.


class Heard(NamedTuple):
    kind: Kind
    name: str  # Of the agent or the replica.
    agent: str  # The one that last told of it.
    silent_ns: int  # By the store's clock, so that the sender's does not matter.
    lived_ns: int
    last_gap_ns: int  # Between its last two rows.
    busy: int  # Requests that it last said were open.
    host: str = ""  # Of an agent that shares its name with those on its engine's other hosts.


class _Row(NamedTuple):
    name: str
    host: str
    negated_ns: list[int]  # Its last two times.
    silent_s: int
    first_heard_s: int  # Ago.
    first_ns: int
    busy: int


class SpanMinute(NamedTuple):
    t_ns: int
    replica: str
    requests: int


def heard(database: Database, time: TimeRange) -> list[Heard]:
    def last(table: str, name: str, busy: str, first_ns: str = "t_ns", chosen: str = "1") -> list[_Row]:
        host = "host" if table == "agents" else "''"
        # An import is stored all at once, which HAVING leaves out.
        sql = f"""
            SELECT {name}, {host}, groupArraySorted(2)(-t_ns), toInt64(now() - max(stored)),
                toInt64(now() - min(stored)), min({first_ns}), argMax({busy}, t_ns)
            FROM {table} WHERE {read.within(table)} AND NOT imported AND {chosen}
            GROUP BY 1, 2 HAVING max(stored) > min(stored)"""
        return [_Row(*row) for row in database.rows(sql, **time._asdict())]

    if not (agents := last("agents", "agent", "running")):
        return []
    kinds: dict[Kind, list[_Row]] = {
        "agent": [row for own in grouped(agents, lambda row: row.name).values() for row in _by_host(own)],
        "engine": last(
            "processes", "replica", "0", "ifNull(started_ns, t_ns)", "process != 'proxy' AND recording = ''"
        ),
        "scrape": last("gauges", "replica", "ifNull(running, 0) + ifNull(waiting, 0)"),
    }
    names, found = {name for name, *_ in agents}, []
    for kind, rows in kinds.items():
        for name, host, negated_ns, silent_s, _, first_ns, busy in rows:
            last_ns, before_ns = -negated_ns[0], -negated_ns[-1]
            # A scraper may add an address to its agent's name.
            agent = max(names & {name, name.rpartition("@")[0]}, default="") or _beating_at(database, last_ns)
            times_ns = silent_s * 10**9, last_ns - first_ns, last_ns - before_ns
            found.append(Heard(kind, name, agent, *times_ns, busy, host))
    return found


def _by_host(agents: list[_Row]) -> list[_Row]:
    """Of one name. A pod that is made anew may have a new host name, and then stands in for the one before."""

    def together(one: _Row, other: _Row) -> bool:
        return min(one.first_heard_s, other.first_heard_s) - max(one.silent_s, other.silent_s) >= TOGETHER_S

    def latest(rows: Iterable[_Row]) -> _Row:
        return min(rows, key=lambda row: row.silent_s)

    if not any(together(*pair) for pair in combinations(agents, 2)):
        return [latest(agents)._replace(host="")]
    return [
        latest([own, *(other for other in agents if other.first_heard_s <= own.silent_s)])._replace(host=own.host)
        for own in agents
    ]


def _beating_at(database: Database, t_ns: int) -> str:
    """A process is stamped with the time of its agent's heartbeat."""
    return str(database.rows("SELECT max(agent) FROM agents WHERE t_ns = {t_ns:Int64}", t_ns=t_ns)[0][0])


def failures(database: Database, time: TimeRange, replica: str) -> int:
    chosen = f"{read.within('requests')} AND replica = {{replica:String}} AND outcome = 'failed'"
    return int(database.rows(f"SELECT count() FROM requests WHERE {chosen}", replica=replica, **time._asdict())[0][0])


def span_minutes(database: Database, time: TimeRange) -> list[SpanMinute]:
    sql = (
        f"SELECT intDiv(end_ns, {MINUTE}) * {MINUTE}, replica, count() FROM requests "
        f"WHERE {read.within('requests')} AND hasAny(sources, ['spans', 'app']) AND NOT imported "
        "GROUP BY 1, 2 ORDER BY 1"
    )
    return [SpanMinute(*row) for row in database.rows(sql, **time._asdict())]
