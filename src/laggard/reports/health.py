"""Who reports, how lately, what was dropped, and what cannot be seen."""

from dataclasses import asdict

from laggard.records import Json
from laggard.records.rows import TABLES
from laggard.records.summary import TimeRange
from laggard.reports.completeness import stored_behind
from laggard.reports.visibility import dropped_sentence, not_visible
from laggard.store import read
from laggard.store.database import Database
from laggard.store.queries.seen import sources_last_ns
from laggard.store.queries.summary import drops, summarize

LATEST_REQUESTS = 2000
# A source is heard through the requests that name it, or through a table that only it fills.
_SOURCE_TABLES = {"recorder": "steps", "app": "flows", "scrapes": "gauges", "gpus": "gpus"}
_SOURCES = ("recorder", "proxy", "spans", "app", "scrapes", "gpus", "client")


def health(database: Database, time: TimeRange, now_ns: int) -> Json:
    """`tables` and `sources` are of the whole store."""

    def age(t_ns: int | None) -> Json:
        return {"age_s": (now_ns - t_ns) / 1e9 if t_ns else None}

    def aged(table: str) -> list[Json]:
        return [asdict(row) | age(row.t_ns) for row in read.latest(database, table, time)]

    extents = {table: read.extent(database, table, TimeRange()) for table in TABLES}
    heard_ns = sources_last_ns(database)
    for source, table in _SOURCE_TABLES.items():
        heard_ns[source] = max(heard_ns.get(source, 0), extents[table][2] or 0)
    return {
        "store": database.place,
        "tables": {table: dict(zip(("rows", "first_ns", "last_ns"), e, strict=True)) for table, e in extents.items()},
        "sources": {source: age(heard_ns.get(source)) for source in _SOURCES},
        "agents": aged("agents"),
        "behind": stored_behind(database, TimeRange(), read.EVERYTHING, now_ns),
        "processes": aged("processes"),
        "dropped": [
            {"stage": stage, "count": count, "sentence": dropped_sentence(stage, count)}
            for stage, count in sorted(drops(database, time).items())
        ],
    }


def visibility(database: Database, time: TimeRange) -> Json:
    """As things stood for the range's latest requests: what was turned on since is no longer missing."""
    summary = summarize(database, read.latest_stretch(database, time, LATEST_REQUESTS))
    summary.drops.clear()  # `health` has those of the whole range.
    said_by_agents = [line for agent in summary.agents for line in agent.not_visible]
    return {"not_visible": list(dict.fromkeys(not_visible(summary) + said_by_agents))}
