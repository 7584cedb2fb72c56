"""Opens the store that the settings name, and brings its schema, retention and size in line with them."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext

from laggard.errors import LaggardError
from laggard.settings import Settings
from laggard.store.database import Database
from laggard.store.disk_cap import DiskCap
from laggard.store.embedded import Caps, embedded_folder
from laggard.store.expiry import set_retention
from laggard.store.failed_writes import FailedWrites
from laggard.store.migrate import applied, migrate
from laggard.store.tokens import forget_torn_tokens, reload_views


@contextmanager
def opened(settings: Settings) -> Iterator[Database]:
    url, folder, caps = settings.clickhouse, embedded_folder(settings), Caps.of(settings)
    if settings.cluster and not url:
        raise LaggardError("--cluster is for a server, and the store is embedded; add --clickhouse URL")
    if not url:
        forget_torn_tokens(folder)
    with closing(Database.server(url) if url else Database.embedded(folder, caps)) as database:
        cap = nullcontext() if url else DiskCap(database, folder, caps.disk_bytes)
        migrate(database, settings.cluster)
        if not url:
            reload_views(database)
        set_retention(database, settings.retention)
        with nullcontext() if url else FailedWrites(database, folder), cap:
            yield database


@contextmanager
def opened_to_read(settings: Settings) -> Iterator[Database]:
    """The embedded store, with the schema that it has. Nothing in it merges or expires meanwhile."""
    with closing(Database.embedded(embedded_folder(settings), Caps.of(settings))) as database:
        applied(database)
        database.command("SYSTEM STOP MERGES")
        yield database
