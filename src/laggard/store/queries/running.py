"""Finds the requests that had not ended when they were last heard of."""

from laggard.records.rows import Request
from laggard.records.selection import Selection
from laggard.records.slots import LATER_NS
from laggard.records.summary import TimeRange
from laggard.store import read
from laggard.store.database import Database


def still_running(database: Database, time: TimeRange, selection: Selection) -> list[Request]:
    """Those that an agent listed at its last heartbeat in the range, and whose end has not been stored since."""
    where, parameters = read.chosen("running", time, selection)
    heartbeats = f"SELECT max(t_ns) FROM agents WHERE {read.within('agents')} GROUP BY agent, host"
    # An imported recording may list running requests and no agents.
    if last_ns := [t_ns for (t_ns,) in database.rows(heartbeats, **time._asdict())]:
        where += f" AND end_ns IN {last_ns}"
    listed = read.select(
        database, "running", f"WHERE {where} ORDER BY end_ns DESC LIMIT 1 BY id, start_ns", **parameters
    )
    if not listed:
        return []
    sql = (
        f"SELECT DISTINCT id FROM requests WHERE end_ns >= {listed[-1].end_ns:d} "
        f"AND end_ns < {min(listed[0].end_ns + LATER_NS, TimeRange().end_ns):d} "
        f"AND id IN (SELECT id FROM running WHERE {where})"
    )
    ended = {request_id for (request_id,) in database.rows(sql, **parameters)}
    return [request for request in listed if request.id not in ended]


def count_running(database: Database, time: TimeRange, selection: Selection) -> int:
    """An agent counts all its running requests but lists only the oldest, so a selection can count only those."""
    counted = sum(agent.running for agent in read.latest(database, "agents", time)) if selection == Selection() else 0
    return counted or len(still_running(database, time, selection))
