"""What an answer on a range lacks: the sources that are not stored up to its end."""

from collections.abc import Sequence

from laggard.records import Json
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.records.times import SECOND
from laggard.store.database import Database
from laggard.store.progress import Progress, of_sources

KEEPING_UP_NS = 10 * SECOND  # A source that is no further behind than this is keeping up.


def behind(sources: Sequence[Progress], time: TimeRange, now_ns: int, grace_ns: int = KEEPING_UP_NS) -> list[Json]:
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
        }
        for each in sorted(sources, key=lambda each: each.until_ns)
        if each.until_ns < expected_ns
    ]


def stored_behind(
    database: Database, time: TimeRange, selection: Selection, now_ns: int, grace_ns: int = KEEPING_UP_NS
) -> list[Json]:
    return behind(of_sources(database, now_ns, selection.replica), time, now_ns, grace_ns)
