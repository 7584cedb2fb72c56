"""Copies one store into another, a piece at a time. Each piece is looked up there afterwards."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pyarrow as pa

from laggard.errors import LaggardError
from laggard.records.summary import TimeRange
from laggard.runtime.config.retention import KEPT, MAX_DAYS, ROLLUPS
from laggard.store import notes, rolling
from laggard.store.conditions import stretches, within_any
from laggard.store.database import Database
from laggard.store.read import Rows, pieces
from laggard.store.rolling import HOUR_S
from laggard.store.schema.expiry import DAY_S, days_kept, set_retention
from laggard.store.schema.tables import SCHEMA

PIECE_ROWS = 20_000
EXPIRING_S = 3600  # A row that the target would delete this soon stays behind, since it could not be verified.
# Requests come last, so that a collector at work on the target finds their verdicts and evidence.
_TABLES = (*sorted({*KEPT, "spans", "learned", "legs", "leg_verdicts"} - {"requests"}), "requests")
_UNFINISHED = {"inbox": notes.JOINED, "spans": notes.JOINED, "requests": notes.JUDGED}


@dataclass
class Moved:
    table: str
    rows: int = 0  # Verified on the target.
    copied: int = 0  # Of those, by this run.
    expired: int = 0


def move_store(source: Database, target: Database, progress: Callable[[Moved], None]) -> Iterator[Moved]:
    """Rollups are copied only for the hours whose requests do not all move. The others are worked out on the target."""
    rolling.roll_up(source)
    [(origin,)] = source.rows(
        "SELECT toString(uuid) FROM system.tables WHERE database = currentDatabase() AND name = 'migrations'"
    )
    if not (moved_at := notes.second(target, f"moved_from/{origin}")):
        _begin(source, target)
        notes.put(target, f"moved_from/{origin}", moved_at := target.now_s())
    days = days_kept(target)
    # Counted from the first run, so that a second one chooses the same rows.
    kept = {name: f"stored >= {max(0, moved_at - days.get(name, MAX_DAYS) * DAY_S + EXPIRING_S):d}" for name in _TABLES}
    partial = _partial_hours(source, kept["requests"])
    for name in _TABLES:
        changed, chosen = {}, "1"
        if name in ROLLUPS:
            changed, chosen = {"moved_from": f"'{origin}'"}, within_any("toInt64(period)", partial)
        elif name == "requests":
            changed = {"moved_from": f"if({within_any('end_ns', partial, 10**9)}, '{origin}', '')"}
        # The target's collector may have gone past their time, so rows that still need it are stored anew.
        if name in _UNFINISHED and (until_s := notes.second(source, _UNFINISHED[name])):
            changed["stored"] = f"if(stored >= {until_s:d}, toDateTime({target.now_s():d}), stored)"
        yield _copy(source, target, name, changed, chosen, kept[name], progress)
    rolling.rewrite(target, rolling.changed_minutes(source, 0, TimeRange()), target.settled_s())


def _begin(source: Database, target: Database) -> None:
    if not target.rows("SELECT 1 FROM requests UNION ALL SELECT 1 FROM rollup_hour LIMIT 1"):
        set_retention(target, {table: days for table, days in days_kept(source).items() if table in KEPT})
        for name in (notes.JOINED, notes.JUDGED, notes.ROLLED_UP):
            notes.put(target, name, min(notes.second(source, name), target.settled_s()))


def _partial_hours(source: Database, kept: str) -> list[tuple[int, int]]:
    rolled_up = source.rows("SELECT toInt64(period), sumIf(samples, metric = 'e2e') FROM rollup_hour GROUP BY 1")
    hour = f"intDiv(end_ns, {HOUR_S * 10**9}) * {HOUR_S}"
    moving = dict(source.rows(f"SELECT {hour}, count(e2e_ms) FROM requests WHERE {kept} GROUP BY 1"))
    partial = [hour_s for hour_s, requests in rolled_up if requests > moving.get(hour_s, 0)]
    return stretches(partial, HOUR_S, most=len(partial) + 1)


def _copy(
    source: Database,
    target: Database,
    name: str,
    changed: dict[str, str],
    chosen: str,
    kept: str,
    progress: Callable[[Moved], None],
) -> Moved:
    """`changed` has SQL for the columns that get another value. Withdrawn rows move too, to stay withdrawn."""
    table = SCHEMA[name]
    moved = Moved(name, expired=Rows(name, f"{chosen} AND NOT {kept}").count(source))
    replaced = f" REPLACE ({', '.join(f'{sql} AS {column}' for column, sql in changed.items())})" if changed else ""
    mark = f"cityHash64(toString(({', '.join(f'`{column}`' for column in table.key)})))"
    revision, is_live = ("revision", "NOT deleted") if table.is_revisable else ("0", "true")
    for piece in pieces(source, table.storage, table.time, PIECE_ROWS):
        own = f"SELECT *{replaced} FROM (SELECT * FROM {table.storage} FINAL WHERE {piece} AND {chosen} AND {kept})"
        rows = source.arrow(
            f"SELECT *, {mark} AS mark, {revision} AS row_revision, toBool({is_live}) AS is_live FROM ({own})"
        )

        def missing(rows: pa.Table = rows, piece: str = piece) -> pa.Table:
            there = dict(target.rows(f"SELECT {mark}, max({revision}) FROM {table.storage} WHERE {piece} GROUP BY 1"))
            ours = zip(rows["mark"].to_pylist(), rows["row_revision"].to_pylist(), strict=True)
            return rows.filter(pa.array([there.get(key, -1) < number for key, number in ours], pa.bool_()))

        if len(new := missing()):
            target.insert(name, new.select(list(table.stored_columns)))
            if lacking := len(missing()):
                raise LaggardError(
                    f"{target.place} lacks {lacking:,} rows of {name} that it has just taken; "
                    "check its replicas, and run this again"
                )
        moved.rows += sum(rows["is_live"].to_pylist())
        moved.copied += sum(new["is_live"].to_pylist())
        progress(moved)
    return moved
