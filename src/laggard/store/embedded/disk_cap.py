"""Keeps the embedded store within its disk cap, and stops inserts before the disk itself is full."""

import logging
import shutil
import time
from collections import Counter
from math import inf
from pathlib import Path
from typing import NamedTuple

from laggard.records.rows import Drop
from laggard.runtime.background import Repeating
from laggard.runtime.config.retention import DETAIL, FOLLOWS, REQUEST_ROWS, ROLLUPS
from laggard.store import notes
from laggard.store.database import Database, StoreError
from laggard.store.rolling import roll_up
from laggard.store.schema.ddl import drop_part
from laggard.store.schema.tables import SCHEMA
from laggard.store.write import arrow_table

EVERY_S, AT_LEAST_EVERY_S = 2, 30
FASTEST_BYTES_PER_S = 200 * 10**6  # No store fills faster, so one that is far from its cap needs few looks.
TRIM_FROM, TRIM_TO = 0.8, 0.7  # Shares of the cap. The rest is for merges, and for what comes between two looks.
RECENT_S = 900  # Verdicts and alerts are still being made from rows this new.
INBOX_KEPT_S = 3600  # Before its latest entry. Those may be the only copy of requests that were acknowledged.
# ClickHouse must write in order to delete, and to start. A small disk keeps only a share of itself free.
SPARE_BYTES, SPARE_SHARE = 64 * 10**6, 0.05
FILE_BYTES = 4096  # What a file wastes of its last block, at most.
_NAMES = {table.storage: table.name for table in SCHEMA.values()}
_WRITTEN_TO_TRIM = ("drops", "notes", *ROLLUPS)

log = logging.getLogger(__name__)


class TablePart(NamedTuple):
    table: str
    name: str
    active: bool
    rows: int
    size: int
    latest_s: int


class DiskCap(Repeating):
    def __init__(self, database: Database, folder: Path, cap_bytes: int) -> None:
        self._database, self._folder, self._cap_bytes = database, folder, cap_bytes
        self._used_bytes = 0
        self._uncounted: list[Drop] = []  # Not written to `drops` yet.
        super().__init__("disk-cap", "the disk cap must wait")
        database.check_room = self.check_room

    def check_room(self, table: str, size: int) -> None:
        disk = shutil.disk_usage(self._folder)
        if disk.free < min(SPARE_BYTES, disk.total * SPARE_SHARE) + size:
            raise StoreError(f"the disk of {self._folder} is full; make room on it, or lower store_gb and restart")
        if self._used_bytes >= self._cap_bytes and table not in _WRITTEN_TO_TRIM:
            raise StoreError(f"{self._database.place} is at its cap of {self._cap_bytes / 1e9:g} GB; raise store_gb")

    def trim(self) -> None:
        """Drops whole parts, which needs no room and works within a partition."""
        sql = (
            f"SELECT table, name, active, rows, bytes_on_disk + {FILE_BYTES} * files, toInt64(max_time) "
            "FROM system.parts WHERE database = currentDatabase() ORDER BY max_time, max_block_number"
        )
        parts = [TablePart(_NAMES.get(table, table), *row) for table, *row in self._database.rows(sql)]
        self._used_bytes = sum(part.size for part in parts)
        held, dropped = sum(part.size for part in parts if part.active), Counter[str]()
        droppable = _first_to_go(parts) if held > TRIM_FROM * self._cap_bytes else []
        try:
            for part in droppable:
                if held <= TRIM_TO * self._cap_bytes:
                    break
                if part.table == "requests" and not self._is_rolled_up(part):
                    break
                if drop_part(self._database, SCHEMA[part.table].storage, part.name):
                    held -= part.size
                    dropped[part.table] += 0 if part.table in FOLLOWS else part.rows
        finally:
            if dropped := +dropped:
                log.info("the store is near store_gb, and dropped its oldest rows: %s", dict(dropped))
                now_ns = time.time_ns()
                for table, rows in dropped.items():
                    self._uncounted.append(Drop(now_ns, "store", rows, table, rows if table == "requests" else 0))
        if self._uncounted:
            self._database.insert("drops", arrow_table("drops", self._uncounted))
            self._uncounted = []

    def _is_rolled_up(self, part: TablePart) -> bool:
        """Sees to it that the rollups count these requests for good. Those of this very second must wait."""
        if part.latest_s >= notes.second(self._database, notes.EXPIRED):
            if part.latest_s >= roll_up(self._database):
                return False
            notes.put(self._database, notes.EXPIRED, part.latest_s + 1)
        return True

    def _work(self, last: bool) -> float:
        if not last:
            self.trim()
        room_s = (TRIM_FROM * self._cap_bytes - self._used_bytes) / FASTEST_BYTES_PER_S
        return min(max(EVERY_S, room_s), AT_LEAST_EVERY_S)


def _first_to_go(parts: list[TablePart]) -> list[TablePart]:
    """`parts` come oldest first, and stay so within a stage."""
    kept_from_s = {part.table: part.latest_s - INBOX_KEPT_S for part in parts if part.table in ("inbox", "spans")}
    parts = [part for part in parts if part.active and part.rows and part.latest_s < kept_from_s.get(part.table, inf)]
    recent_s = time.time() - RECENT_S
    old = [part for part in parts if part.latest_s < recent_s]
    recent = [part for part in parts if part.latest_s >= recent_s]
    detail = (*DETAIL, "spans", "learned", "legs", "leg_verdicts")
    kinds: list[tuple[str, ...]] = [detail, (*REQUEST_ROWS, "verdict_sample")]
    stages = [(among, tables) for among in (old, recent) for tables in kinds]
    stages += [(parts, (table,)) for table in ("seen", "digests", *ROLLUPS)]
    return [part for among, tables in stages for part in among if part.table in tables]
