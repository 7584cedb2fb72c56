"""Who reports, which sources are behind, what was dropped, and what cannot be seen."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import cast

from laggard.records.answers.health import (
    Behind,
    Completeness,
    Health,
    HeardAgent,
    HeardProcess,
    Lacking,
    TableExtent,
    Visibility,
)
from laggard.records.rows import TABLES
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.records.times import SECOND
from laggard.reports.visibility import dropped_sentence, not_visible
from laggard.reports.wording import lacking_sentences
from laggard.store import read
from laggard.store.database import Database
from laggard.store.queries.progress import Progress, agents, held_at_proxies, of_sources
from laggard.store.queries.seen import sources_last_ns
from laggard.store.queries.summary import dropped_requests, drops, summarize

LATEST_REQUESTS = 2000
# A source is heard through the requests that name it, or through a table that only it fills.
_SOURCE_TABLES = {"recorder": "steps", "app": "flows", "scrapes": "gauges", "gpus": "gpus"}
_SOURCES = ("recorder", "proxy", "spans", "app", "scrapes", "gpus", "client")
KEEPING_UP_NS = 10 * SECOND  # A source that is no further behind than this is keeping up.


def health(database: Database, time: TimeRange, now_ns: int) -> Health:
    def age_s(t_ns: int | None) -> float | None:
        return (now_ns - t_ns) / 1e9 if t_ns else None

    def heard(table: str) -> list[object]:
        return [asdict(row) | {"age_s": age_s(row.t_ns)} for row in read.latest(database, table, time)]

    tables = {table: _extent(database, table) for table in TABLES}
    heard_ns = sources_last_ns(database)
    for source, table in _SOURCE_TABLES.items():
        heard_ns[source] = max(heard_ns.get(source, 0), tables[table]["last_ns"] or 0)
    return {
        "store": database.place,
        "tables": tables,
        "sources": {source: {"age_s": age_s(heard_ns.get(source))} for source in _SOURCES},
        "agents": cast(list[HeardAgent], heard("agents")),
        "behind": stored_behind(database, TimeRange(), read.EVERYTHING, now_ns),
        "processes": cast(list[HeardProcess], heard("processes")),
        "dropped": [
            {"stage": stage, "count": count, "sentence": dropped_sentence(stage, count)}
            for stage, count in sorted(drops(database, time).items())
        ],
    }


def _extent(database: Database, table: str) -> TableExtent:
    rows, first_ns, last_ns = read.extent(database, table, TimeRange())
    return {"rows": rows, "first_ns": first_ns if rows else None, "last_ns": last_ns if rows else None}


def visibility(database: Database, time: TimeRange) -> Visibility:
    """As things stood for the range's latest requests: what was turned on since is no longer missing."""
    summary = summarize(database, read.latest_stretch(database, time, LATEST_REQUESTS))
    summary.drops.clear()  # `health` has those of the whole range.
    said_by_agents = [line for agent in summary.agents for line in agent.not_visible]
    return {"not_visible": list(dict.fromkeys(not_visible(summary) + said_by_agents))}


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
