"""Finds requests by what a person has: an id, the header that it was made from, a trace id, or the start of one."""

from laggard.records.ids import ID_PREFIX, MAX_MATCHES, Sought
from laggard.records.rows import Request
from laggard.records.summary import TimeRange
from laggard.store import read
from laggard.store.database import Database


def matching(database: Database, sought: Sought, likely: TimeRange) -> list[Request]:
    """As `Sought.best`. Ids have no index, so `likely` is read first."""
    found: list[Request] = []
    for time in (likely, TimeRange(likely.end_ns), TimeRange(0, likely.start_ns)):
        for table in ("requests", "running") if time.start_ns < time.end_ns else ():
            found = sought.best(found + _candidates(database, table, sought, time))
            if found and sought.match(found[0]) != "start":
                return found
    return found


def _candidates(database: Database, table: str, sought: Sought, time: TimeRange) -> list[Request]:
    """As `Sought.match`. The first condition only saves most rows from the regular expression."""
    shared = f"replaceRegexpOne(id, '{ID_PREFIX.pattern}', '')"
    of_leg = "(prefill_id != '' AND prefill_id IN {ids:Array(String)})"
    named = f"id IN {{ids:Array(String)}} OR {shared} IN {{ids:Array(String)}} OR {of_leg}"
    whole = f"({named} OR trace_id = {{trace:String}})"
    fits = "startsWith({0}, {{start:String}}) AND endsWith({0}, {{ending:String}})"
    begins = " OR ".join(map(fits.format, ("id", shared, "trace_id")))
    rows = read.chosen(table, time).only(
        "multiSearchAny(id, {parts:Array(String)}) OR startsWith(trace_id, {trace_start:String}) OR " + of_leg,
        parts=[*sought.ids, sought.start or sought.ids[0]],
        trace_start=(sought.trace_id or sought.start or "-"),
    )
    rows = rows.only(
        f"{whole} OR ({{start:String}} != '' AND ({begins}))",
        ids=list(sought.ids),
        trace=sought.trace_id or "-",
        start=sought.start,
        ending=sought.ending,
    )
    order = f"ORDER BY {whole} DESC, end_ns DESC LIMIT 1 BY id, start_ns LIMIT {MAX_MATCHES + 1}"
    ends_ns = rows.column(database, "end_ns", order)
    return rows.only(f"end_ns IN {ends_ns}").records(database, order) if ends_ns else []
