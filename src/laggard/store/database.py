"""Connections to ClickHouse: embedded in this process, or a server."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import clickhouse_connect
from clickhouse_connect.driver.client import Client
from clickhouse_connect.driver.exceptions import ClickHouseError

from laggard.errors import LaggardError
from laggard.store.embedded.engine import DEFAULT_CAPS, Caps, connect_embedded
from laggard.store.names import NameLimiter
from laggard.store.schema.packing import packed
from laggard.store.schema.tables import SCHEMA

DEFAULT_DATABASE = "laggard"
# A row is stamped as its insert begins. On a server, it is taken to be readable this much later.
VISIBLE_WITHIN_S = 60
MAX_INSERT_S = 45  # An insert that takes longer is not acknowledged, so its rows come again with a new stamp.
_MEMORY_LIMIT_EXCEEDED = 241
# Merges and FINAL replace rows of one key, so a small insert need not look for them. One of this size, or from a query,
# does: its part may stay for long, and FINAL then reads it without merging.
_LARGE_ROWS = 50_000
_INSERT_SETTINGS = {
    "async_insert": 0,
    "insert_deduplicate": 0,  # The tables' keys do that.
    "max_partitions_per_insert_block": 0,  # Or rows with times in a hundred months would block their batch for ever.
}
_CLUSTER_SETTINGS = {
    "distributed_foreground_insert": 1,
    "insert_quorum": "auto",
    "insert_quorum_timeout": 20_000,
    "distributed_product_mode": "global",  # A subquery sees every shard.
    "skip_unavailable_shards": 0,
    "alter_sync": 2,  # One replica of a shard runs an ALTER, and the next statement needs it on all.
    # All collectors write to and read from the same replica while it is well, so each sees what the others wrote.
    "load_balancing": "in_order",
    "prefer_localhost_replica": 0,
    "max_replica_delay_for_distributed_queries": 5,
}


class StoreError(LaggardError):
    """The store did not do it. The same call may work later."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code  # ClickHouse's.


class Database:
    """Each thread gets its own client, because a client runs one call at a time."""

    def __init__(self, connect: Callable[..., Client], name: str, place: str, is_embedded: bool = False) -> None:
        self._connect, self.name, self.place, self.is_embedded = connect, name, place, is_embedded
        self.cluster = ""  # `migrate` sets it.
        self.check_room: Callable[[str, int], None] | None = None  # Given a table and bytes, it may raise StoreError.
        self.confirmed: Callable[[], AbstractContextManager[None]] = nullcontext  # `FailedWrites` sets it.
        self.last_insert_failed = False
        self._names = NameLimiter()
        self._local = threading.local()
        self._clients: list[Client] = []
        self._lock = threading.Lock()
        self._inserts_began_s: list[float] = []
        self._writes = Counter[str]()  # By table. Under "" are the commands, which may change any.
        self._revision: int | None = None

    @classmethod
    def embedded(cls, folder: Path, caps: Caps = DEFAULT_CAPS) -> "Database":
        return cls(partial(connect_embedded, folder, caps), DEFAULT_DATABASE, f"embedded ClickHouse in {folder}", True)

    @classmethod
    def server(cls, url: str) -> "Database":
        parts = urlsplit(url)
        port = parts.port or (8443 if parts.scheme == "https" else 8123)
        connect = partial(
            clickhouse_connect.get_client,
            interface=parts.scheme,
            host=parts.hostname,
            port=port,
            username=unquote(parts.username or "default"),
            password=unquote(parts.password or ""),
            autogenerate_session_id=False,
            compress=False,  # Batches are small, and this leaves nothing for a proxy to negotiate.
        )
        name = unquote(parts.path.strip("/")) or DEFAULT_DATABASE
        return cls(connect, name, f"ClickHouse at {parts.hostname}:{port}")

    def system(self) -> "Database":
        """The same server, for when this database may not exist yet. It closes with this one."""
        system = Database(self._connect, "system", self.place, self.is_embedded)
        system._clients = self._clients
        return system

    def rows(self, sql: str, **parameters: object) -> list[Any]:
        """Values go in as `{name:Type}` parameters, never as text."""
        return list(self._guarded(lambda: self._client().query(sql, parameters, self._settings()).result_rows))

    def arrow(self, sql: str, **parameters: object) -> Any:
        return self._guarded(lambda: self._client().query_arrow(sql, parameters, self._settings(), use_strings=True))

    def json_lines(self, sql: str, **parameters: object) -> bytes:
        """A JSON array for each row, for another process to read."""
        sql += " SETTINGS output_format_json_quote_64bit_integers = 0"
        settings = self._settings()
        return bytes(self._guarded(lambda: self._client().raw_query(sql, parameters, settings, "JSONCompactEachRow")))

    def command(self, sql: str, **parameters: object) -> None:
        try:
            self._guarded(lambda: self._client().command(sql, parameters, settings=self._settings()))
        finally:
            with self._lock:
                self._writes[""] += 1

    def is_granted(self, grant: str) -> bool:
        return bool(int(self._guarded(lambda: self._client().command(f"CHECK GRANT {grant}"))))

    def insert(self, table: str, arrow_table: Any) -> None:
        """Returns once the rows are on disk. If it raises, any of them may be."""
        if table == "requests" and "unlisted" not in arrow_table.column_names:
            arrow_table = self._names.marked(arrow_table)
        self._insert_as_given(table, arrow_table)

    def _insert_as_given(self, table: str, arrow_table: Any) -> None:
        arrow_table = packed(SCHEMA[table].packed, arrow_table)
        with self._inserting(table, arrow_table.nbytes) as settings:
            settings["optimize_on_insert"] = int(len(arrow_table) >= _LARGE_ROWS)
            self._guarded(lambda: self._client().insert_arrow(SCHEMA[table].storage, arrow_table, settings=settings))

    def insert_query(self, table: str, columns: list[str], query: str) -> None:
        """The rows of a table with packed columns pass through this process, so they must fit in memory."""
        if SCHEMA[table].packed:
            if len(rows := self.arrow(query)):
                self._insert_as_given(table, rows.rename_columns(columns))
            return
        with self._inserting(table, 0, is_timed=False) as settings:
            settings["optimize_on_insert"] = 1
            sql = f"INSERT INTO {SCHEMA[table].storage} ({', '.join(f'`{name}`' for name in columns)}) {query}"
            self._guarded(lambda: self._client().command(sql, settings=settings))

    def now_s(self) -> int:
        """By the store's clock, which stamps `stored`."""
        return int(time.time()) if self.is_embedded else int(self.rows("SELECT toInt64(now())")[0][0])

    def settled_s(self) -> int:
        """Every row whose `stored` is before this can be read."""
        if not self.is_embedded:
            return self.now_s() - VISIBLE_WITHIN_S
        with self._lock:
            return int(min([time.time(), *self._inserts_began_s]))

    def write_mark(self, *tables: str) -> object:
        """Equal to an earlier mark only if none of these tables was written since, so that a loop can skip its pass.

        Take it before reading them. A server has other writers, so its marks always differ.
        """
        if not self.is_embedded:
            return object()
        with self._lock:
            return sum(self._writes[table] for table in ("", *tables))

    def next_revision(self) -> int:
        """Higher than any before it, even after the clock was set back."""
        if self._revision is None:
            highest = (f"(SELECT max(revision) FROM {each.storage})" for each in SCHEMA.values() if each.is_revisable)
            self._revision = max(self.rows(f"SELECT {', '.join(highest)}")[0])
        with self._lock:
            self._revision = max(self._revision + 1, time.time_ns())
            return self._revision

    @contextmanager
    def _inserting(self, table: str, size: int, is_timed: bool = True) -> Iterator[dict[str, Any]]:
        if self.check_room:
            self.check_room(table, size)
        settings = self._settings() | _INSERT_SETTINGS
        if self.is_embedded:
            settings["max_memory_usage"] = 0  # Only questions are held to a share of the cap.
        with self._lock:
            self._inserts_began_s.append(began_s := time.time())
        try:
            with self.confirmed():
                yield settings
            self.last_insert_failed = False
        except StoreError:
            self.last_insert_failed = True
            raise
        finally:
            with self._lock:
                self._inserts_began_s.remove(began_s)
                self._writes[table] += 1
        if is_timed and not self.is_embedded and time.time() - began_s > MAX_INSERT_S:
            raise StoreError(f"{self.place} took over {MAX_INSERT_S} s for an insert; check its load")

    def close(self) -> None:
        while self._clients:
            self._clients.pop().close()

    def _settings(self) -> dict[str, Any]:
        return dict(_CLUSTER_SETTINGS) if self.cluster else {}

    def _client(self) -> Client:
        client: Client | None = getattr(self._local, "client", None)
        if client is None:
            client = self._local.client = self._connect(database=self.name)
            self._clients.append(client)
        return client

    def _guarded(self, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except (ClickHouseError, OSError) as error:
            if (code := getattr(error, "code", None)) == _MEMORY_LIMIT_EXCEEDED:
                fix = "raise store_memory_mb" if self.is_embedded else "raise its memory limits"
                raise StoreError(f"{self.place} ran out of memory; ask about a shorter time, or {fix}", code) from error
            reason = " ".join(str(error).split())[:300]
            raise StoreError(f"{self.place} failed: {reason}; check that it is up and has room", code) from error
