"""Opens the store that the settings name, and brings its schema, retention and size in line with them."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext

from laggard.errors import LaggardError
from laggard.runtime.config.settings import Settings
from laggard.store.database import Database
from laggard.store.embedded.disk_cap import DiskCap
from laggard.store.embedded.engine import Caps, embedded_folder
from laggard.store.embedded.failed_writes import FailedWrites
from laggard.store.schema.expiry import set_retention
from laggard.store.schema.from_version_7 import Tell
from laggard.store.schema.migrate import migrate


@contextmanager
def opened(settings: Settings, capped: bool = True, tell: Tell = lambda _news: None) -> Iterator[Database]:
    """Unless it is `capped`, the embedded store drops nothing for its size."""
    url, folder, caps = settings.clickhouse, embedded_folder(settings), Caps.of(settings)
    if settings.cluster and not url:
        raise LaggardError("--cluster is for a server, and the store is embedded; add --clickhouse URL")
    if url:
        with closing(Database.server(url)) as database:
            migrate(database, settings.cluster, tell)
            set_retention(database, settings.retention)
            yield database
        return
    with closing(Database.embedded(folder, caps)) as database, FailedWrites(database, folder) as failed_writes:
        cap = DiskCap(database, folder, caps.disk_bytes)
        migrate(database, tell=tell)
        set_retention(database, settings.retention)
        failed_writes.name_torn_parts()
        with cap if capped else nullcontext():
            yield database
