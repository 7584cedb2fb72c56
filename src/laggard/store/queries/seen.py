"""Which sources, and which values to filter by, were on requests."""

from laggard.records.evidence import described_range
from laggard.records.shapes import shape_name
from laggard.records.summary import TimeRange
from laggard.store import read
from laggard.store.database import Database

MAX_VALUES = 200  # Of each key: the latest.
MAX_KEYS = 24


def filter_values(database: Database, time: TimeRange) -> dict[str, list[str]]:
    """By a Selection's keys. They are known by the hour, so a value from just outside the range may be listed."""
    sql = (
        "SELECT key, value FROM seen WHERE key != 'source' AND last_ns >= {start_ns:Int64} "
        "AND first_ns < {end_ns:Int64} GROUP BY key, value ORDER BY startsWith(key, 'label.'), key, max(last_ns) DESC "
        f"LIMIT {MAX_VALUES} BY key LIMIT {MAX_KEYS * MAX_VALUES}"
    )
    found: dict[str, list[str]] = {}
    for key, value in database.rows(sql, **time._asdict()):
        found.setdefault(key, []).append(value)
    shapes = sorted((int(prompt), int(output)) for prompt, output in map(str.split, found.get("shape", ())))
    values = {key: sorted(found[key]) for key in list(found)[:MAX_KEYS]}
    return values | {"shape": list(map(shape_name, shapes))}


def sources_last_ns(database: Database) -> dict[str, int]:
    return dict(database.rows("SELECT value, max(last_ns) FROM seen WHERE key = 'source' GROUP BY value"))


def recordings(database: Database, time: TimeRange) -> list[str]:
    """What was played back."""
    played = read.chosen("processes", described_range(time)).only("recording != ''")
    return played.column(database, "DISTINCT recording", "ORDER BY ALL")
