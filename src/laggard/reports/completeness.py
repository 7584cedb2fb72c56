"""What an answer on a range lacks: the sources that are not stored up to its end, and the requests that were lost."""

from collections.abc import Sequence

from laggard.records.answers.completeness import Behind, Completeness, Lacking
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.records.times import SECOND
from laggard.reports.lacking import lacking_sentences
from laggard.store.database import Database
from laggard.store.queries.progress import Progress, agents, held_at_proxies, of_sources
from laggard.store.queries.summary import dropped_requests

KEEPING_UP_NS = 10 * SECOND  # A source that is no further behind than this is keeping up.


def completeness(database: Database, time: TimeRange, selection: Selection, now_ns: int) -> Completeness:
    found: Lacking = {
        "behind": stored_behind(database, time, selection, now_ns),
        "dropped_requests": dropped_requests(database, time),
    }
    heard = sum(not agent.stopping for agent in agents(database, KEEPING_UP_NS))
    return {"summary": lacking_sentences(found), "now_ns": now_ns, "agents_heard": heard, **found}


def stored_behind(database: Database, time: TimeRange, selection: Selection, now_ns: int) -> list[Behind]:
    """A range that has ended must be stored whole. One that is still open is expected to lack its last moments."""
    grace_ns = KEEPING_UP_NS if time.end_ns > now_ns else 0
    sources = held_at_proxies(database, now_ns, selection.replica) + of_sources(database, now_ns, selection.replica)
    return behind(sources, time, now_ns, grace_ns)


def behind(sources: Sequence[Progress], time: TimeRange, now_ns: int, grace_ns: int = KEEPING_UP_NS) -> list[Behind]:
    """The furthest behind first. With `grace_ns`, the last moments before now are not expected yet."""
    expected_ns = min(time.end_ns, now_ns - grace_ns)
    return [
        {
            "source": each.kind,
            "name": each.name or None,
            "host": each.host or None,
            "stored_until_ns": each.until_ns,
            "behind_s": round((now_ns - each.until_ns) / 1e9, 1),
            "silent_s": each.silent_s,
            "replaced": each.gone_by_ns is not None,
        }
        for each in sorted(sources, key=lambda each: each.until_ns)
        if each.until_ns < expected_ns and time.start_ns < (each.gone_by_ns or time.end_ns)
    ]
