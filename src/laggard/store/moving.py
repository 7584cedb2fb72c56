"""Copies one store into another, a piece at a time. Each piece is compared with what is there, so none counts twice."""

import hashlib
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from laggard.errors import LaggardError
from laggard.records.rows import TABLES
from laggard.retention import KEPT, MAX_DAYS, ROLLUPS
from laggard.store.database import Database
from laggard.store.expiry import days_kept, set_retention

PIECE_ROWS, PIECE_BYTES = 20_000, 16 * 10**6
SLOT_NS = 10 * 10**9
EXPIRING_S = 3600  # A row that the target would delete this soon stays behind, since it could not be verified.
# Those that are not records: their time, and what else tells their rows apart. Views fill the remaining tables anew.
_OWN_TABLES = {"inbox": ("received_ns", ("settled_ns",)), "notes": ("t_ns", ("name",))}


@dataclass
class Moved:
    table: str
    rows: int = 0  # Verified on the target.
    copied: int = 0  # Of those, by this run.
    expired: int = 0


def move_store(source: Database, target: Database, progress: Callable[[Moved], None]) -> Iterator[Moved]:
    """The target has the latest schema. The source may have an older one, and is only read."""
    if not target.rows("SELECT 1 FROM rollup_hour LIMIT 1"):
        set_retention(target, {table: days for table, days in days_kept(source).items() if table in KEPT})
    ids = dict(source.rows("SELECT name, toString(uuid) FROM system.tables WHERE database = currentDatabase()"))
    days = days_kept(target)
    if target.rows("SELECT 1 FROM notes LIMIT 1"):  # They say how far the server's own collector has got.
        ids.pop("notes", None)
    # Requests come last, so that a collector at work on the target finds their verdicts and evidence.
    for table in sorted({*KEPT, *_OWN_TABLES} & ids.keys(), key=lambda name: (name == "requests", name)):
        kept_from_s = int(time.time()) - days.get(table, MAX_DAYS) * 86_400
        yield _Copy(source, target, table, ids["migrations"], max(0, kept_from_s + EXPIRING_S)).run(progress)


class _Copy:
    """A row's `weight` is 1, or a rollup's samples. The target has it all once each `mark` weighs as much there."""

    def __init__(self, source: Database, target: Database, table: str, origin: str, kept_from_s: int) -> None:
        self._source, self._target, self._table, self._origin = source, target, table, origin
        self._kept = f"stored >= {kept_from_s:d}"
        self._is_rollup = table in ROLLUPS
        self._is_tagged = self._is_rollup or table == "requests"
        self._columns = [row[0] for row in source.rows(f"DESCRIBE {table}") if row[0] not in ("unlisted", "moved_from")]
        if self._is_rollup:
            self._from, self._weight = f"{table} FINAL", "samples"
            self._time, self._slot = "period", "toInt64(period)"
            key = ["toInt64(period)", *self._columns[1 : self._columns.index("bins")]]
        else:
            self._from, self._weight = table, "toInt64(1)"
            self._time, own = _OWN_TABLES.get(table) or (TABLES[table].time, TABLES[table].key)
            self._slot = f"intDiv({self._time}, {SLOT_NS})"
            key = [self._time, "toInt64(stored)", *own, *["replica"] * ("replica" in self._columns)]
        self._mark = f"cityHash64(toString(({', '.join(key)})))"

    def run(self, progress: Callable[[Moved], None]) -> Moved:
        [(expired,)] = self._source.rows(f"SELECT count() FROM {self._from} WHERE NOT {self._kept}")
        moved = Moved(self._table, expired=expired)
        columns = ", ".join(f"`{name}`" for name in self._columns)
        for piece in self._pieces():
            rows = self._source.arrow(
                f"SELECT {columns}, {self._mark} AS mark, {self._weight} AS weight FROM {self._from} "
                f"WHERE {piece} AND {self._kept} ORDER BY mark"
            )
            if missing := self._missing(rows, piece):
                token = hashlib.sha256(repr(missing.select(["mark", "weight"]).to_pydict()).encode()).hexdigest()
                self._target.insert(self._table, self._tagged(missing), f"{self._origin}/{token}")
                if lacking := len(self._missing(rows, piece)):
                    raise LaggardError(
                        f"{self._target.place} lacks {lacking:,} rows of {self._table} that it has just taken; "
                        "check its replicas, and run this again"
                    )
            moved.rows += len(rows)
            moved.copied += len(missing)
            progress(moved)
        return moved

    def _pieces(self) -> Iterator[str]:
        """Conditions that together choose each row once."""
        [(row_bytes,)] = self._source.rows(
            "SELECT intDiv(sum(data_uncompressed_bytes), greatest(sum(rows), 1)) + 1 FROM system.parts "
            "WHERE active AND database = currentDatabase() AND table = {table:String}",
            table=self._table,
        )
        most = max(1, min(PIECE_ROWS, PIECE_BYTES // row_bytes))
        time_ = self._slot if self._is_rollup else self._time
        figures = f"min({time_}) AS first, max({time_}) AS last, count() AS size"
        slots = f"SELECT {figures} FROM {self._table} GROUP BY {self._slot}"
        numbered = f"SELECT *, intDiv(sum(size) OVER (ORDER BY first), {most}) AS piece FROM ({slots})"
        for first, last, size in self._source.rows(
            f"SELECT min(first), max(last), sum(size) FROM ({numbered}) GROUP BY piece ORDER BY piece"
        ):
            shares = -(-size // (2 * most))
            for share in range(shares):
                yield f"{self._time} BETWEEN {first} AND {last} AND modulo({self._mark}, {shares}) = {share}"

    def _missing(self, rows: Any, piece: str) -> Any:
        ours = f"{piece} AND moved_from = {{origin:String}}" if self._is_tagged else piece
        sql = f"SELECT {self._mark} AS mark, sum({self._weight}) FROM {self._table} WHERE {ours} GROUP BY mark"
        there = Counter(dict(self._target.rows(sql, origin=self._origin)))
        absent: list[int] = []
        grown: list[int] = []
        for index, (mark, weight) in enumerate(zip(rows["mark"].to_pylist(), rows["weight"].to_pylist(), strict=True)):
            if there[mark] < weight:
                (grown if there[mark] else absent).append(index)
            there[mark] = max(0, there[mark] - weight)
        whole, partly = (rows.take(pa.array(indexes, pa.int64())) for indexes in (absent, grown))
        return pa.concat_tables([whole, self._added_since(partly, ours)]) if grown else whole

    def _added_since(self, rows: Any, ours: str) -> Any:
        """What the source has added to these rollups since an earlier move."""
        sql = f"SELECT {self._mark} AS mark, sum(samples), sumMap(bins) FROM {self._table} WHERE {ours} GROUP BY mark"
        there = {mark: rest for mark, *rest in self._target.rows(sql, origin=self._origin)}
        added = rows.to_pylist()
        for row in added:
            samples, bins = there[row["mark"]]
            new = Counter(dict(zip(*row["bins"].values(), strict=True))) - Counter(dict(zip(*bins, strict=True)))
            row["bins"] = dict(zip(row["bins"], (list(new), list(new.values())), strict=True))
            row["samples"] -= samples
        return pa.Table.from_pylist(added, rows.schema)

    def _tagged(self, rows: Any) -> Any:
        rows = rows.select(self._columns)
        return rows.append_column("moved_from", pa.repeat(self._origin, len(rows))) if self._is_tagged else rows
