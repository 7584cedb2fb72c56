"""Keeps the embedded store within its disk cap, and stops inserts before the disk itself is full."""

import logging
import shutil
import time
import uuid
from collections import Counter
from math import inf
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from laggard.background import Background
from laggard.retention import DETAIL, FOLLOWS, REQUEST_ROWS, ROLLUPS
from laggard.store.database import Database, StoreError

EVERY_S = 2
TRIM_FROM, TRIM_TO = 0.8, 0.7  # Shares of the cap. The rest is for merges, and for what comes between two looks.
RECENT_S = 900  # Verdicts and alerts are still being made from rows this new.
INBOX_KEPT_S = 3600  # Before its latest entry. Those may be the only copy of requests that were acknowledged.
# ClickHouse must write in order to delete, and to start. A small disk keeps only a share of itself free.
SPARE_BYTES, SPARE_SHARE = 64 * 10**6, 0.05
FILE_BYTES = 4096  # What a file wastes of its last block, at most.
_NO_SUCH_DATA_PART = 232

log = logging.getLogger(__name__)


class Part(NamedTuple):
    table: str
    name: str
    active: bool
    rows: int
    size: int
    latest_s: int


class DiskCap(Background):
    def __init__(self, database: Database, folder: Path, cap_bytes: int) -> None:
        self._database, self._folder, self._cap_bytes = database, folder, cap_bytes
        self._used_bytes = 0
        self._uncounted: list[tuple[str, Counter[str]]] = []  # A token, and rows by table.
        super().__init__("disk-cap")
        database.check_room = self.check_room

    def check_room(self, table: str, size: int) -> None:
        disk = shutil.disk_usage(self._folder)
        if disk.free < min(SPARE_BYTES, disk.total * SPARE_SHARE) + size:
            raise StoreError(f"the disk of {self._folder} is full; make room on it, or lower store_gb and restart")
        if self._used_bytes >= self._cap_bytes and table != "drops":
            raise StoreError(f"{self._database.place} is at its cap of {self._cap_bytes / 1e9:g} GB; raise store_gb")

    def trim(self) -> None:
        """Drops whole parts, which needs no room and works within a partition."""
        sql = (
            f"SELECT table, name, active, rows, bytes_on_disk + {FILE_BYTES} * files, toInt64(max_time) "
            "FROM system.parts WHERE database = currentDatabase() ORDER BY max_time, max_block_number"
        )
        parts = [Part(*row) for row in self._database.rows(sql)]
        self._used_bytes = sum(part.size for part in parts)
        held, dropped = sum(part.size for part in parts if part.active), Counter[str]()
        try:
            for part in _first_to_go(parts) if held > TRIM_FROM * self._cap_bytes else ():
                if held <= TRIM_TO * self._cap_bytes:
                    break
                if self._drop(part):
                    held -= part.size
                    dropped[part.table] += part.rows * (part.table not in FOLLOWS)
        finally:
            if dropped := +dropped:
                log.info("the store is near store_gb, and dropped its oldest rows: %s", dict(dropped))
                self._uncounted.append((uuid.uuid4().hex, dropped))
        while self._uncounted:
            self._count(*self._uncounted[0])
            del self._uncounted[0]

    def _drop(self, part: Part) -> bool:
        """False if it was merged since it was listed."""
        try:
            self._database.command(f"ALTER TABLE {part.table} DROP PART '{part.name}'")
        except StoreError as error:
            if error.code != _NO_SUCH_DATA_PART:
                raise
            return False
        return True

    def _count(self, token: str, dropped: Counter[str]) -> None:
        rows = [
            {
                "t_ns": time.time_ns(),
                "stage": "store",
                "count": n,
                "source": table,
                "requests": n * (table == "requests"),
            }
            for table, n in dropped.items()
        ]
        self._database.insert("drops", pa.Table.from_pylist(rows), token)

    def _run(self) -> None:
        complained = False
        while True:
            try:
                self.trim()
                complained = False
            except StoreError as error:
                if not complained:
                    log.warning("the disk cap must wait: %s", error)
                complained = True
            if self._stop.wait(EVERY_S):
                return


def _first_to_go(parts: list[Part]) -> list[Part]:
    """`parts` come oldest first, and stay so within a stage."""
    kept_from_s = {part.table: part.latest_s - INBOX_KEPT_S for part in parts if part.table in ("inbox", "notes")}
    parts = [part for part in parts if part.active and part.rows and part.latest_s < kept_from_s.get(part.table, inf)]
    recent_s = time.time() - RECENT_S
    old = [part for part in parts if part.latest_s < recent_s]
    recent = [part for part in parts if part.latest_s >= recent_s]
    kinds: list[tuple[str, ...]] = [(*DETAIL, "notes"), (*REQUEST_ROWS, "verdict_sample")]
    stages = [(among, tables) for among in (old, recent) for tables in kinds]
    stages += [(parts, (table,)) for table in ("seen", "digests", *ROLLUPS)]
    return [part for among, tables in stages for part in among if part.table in tables]
