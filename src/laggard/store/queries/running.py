"""Finds the requests that had not ended when they were last heard of."""

from laggard.records.rows import Request
from laggard.records.selection import Selection
from laggard.records.slots import LATER_NS
from laggard.records.summary import TimeRange
from laggard.store import read
from laggard.store.database import Database


def still_running(database: Database, time: TimeRange, selection: Selection) -> list[Request]:
    """Those that an agent listed at its last heartbeat in the range, and whose end has not been stored since."""
    rows = read.chosen("running", time, selection)
    # An imported recording may list running requests and no agents.
    if last_ns := read.chosen("agents", time).column(database, "max(t_ns)", "GROUP BY agent, host"):
        rows = rows.only(f"end_ns IN {last_ns}")
    if not (listed := rows.records(database, "ORDER BY end_ns DESC LIMIT 1 BY id, start_ns")):
        return []
    since = read.chosen("requests", TimeRange(listed[-1].end_ns, listed[0].end_ns).widened(0, LATER_NS))
    ended = set(since.only(f"id IN ({rows.sql('id')})", **rows.parameters).column(database, "DISTINCT id"))
    return [request for request in listed if request.id not in ended]
