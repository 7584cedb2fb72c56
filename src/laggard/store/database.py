"""Connections to ClickHouse: embedded in this process, or a server."""

import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import clickhouse_connect
from clickhouse_connect.driver.client import Client
from clickhouse_connect.driver.exceptions import ClickHouseError

from laggard.errors import LaggardError
from laggard.store.embedded import DEFAULT_CAPS, Caps, connect_embedded

DEFAULT_DATABASE = "laggard"
_INSERT_SETTINGS = {"async_insert": 0, "deduplicate_blocks_in_dependent_materialized_views": 1}


class StoreError(LaggardError):
    """The store did not do it. The same call may work later."""


class Database:
    """Each thread gets its own client, because a client runs one call at a time."""

    def __init__(self, connect: Callable[..., Client], name: str, place: str) -> None:
        self._connect, self._name, self.place = connect, name, place
        self._local = threading.local()
        self._clients: list[Client] = []

    @classmethod
    def embedded(cls, folder: Path, caps: Caps = DEFAULT_CAPS) -> "Database":
        connect = partial(connect_embedded, folder, caps)
        return cls(connect, DEFAULT_DATABASE, f"embedded ClickHouse in {folder}")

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

    def create(self) -> None:
        def create_if_missing() -> None:
            self._clients.append(client := self._connect())
            name = {"name": self._name}
            # Asking first spares a user who may not create databases.
            if not client.query("SELECT 1 FROM system.databases WHERE name = {name:String}", name).result_rows:
                client.command("CREATE DATABASE IF NOT EXISTS {name:Identifier}", name)

        self._guarded(create_if_missing)

    def rows(self, sql: str, **parameters: object) -> list[Any]:
        """Values go in as `{name:Type}` parameters, never as text."""
        return list(self._guarded(lambda: self._client().query(sql, parameters).result_rows))

    def command(self, sql: str, **parameters: object) -> None:
        self._guarded(lambda: self._client().command(sql, parameters))

    def insert(self, table: str, arrow_table: Any, token: str) -> None:
        settings = {**_INSERT_SETTINGS, "insert_deduplication_token": token}
        self._guarded(lambda: self._client().insert_arrow(table, arrow_table, settings=settings))

    def close(self) -> None:
        while self._clients:
            self._clients.pop().close()

    def _client(self) -> Client:
        client: Client | None = getattr(self._local, "client", None)
        if client is None:
            client = self._local.client = self._connect(database=self._name)
            self._clients.append(client)
        return client

    def _guarded(self, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except (ClickHouseError, OSError) as error:
            reason = " ".join(str(error).split())[:300]
            raise StoreError(f"{self.place} failed: {reason}; check that it is up and has room") from error
