"""Opens the store that the settings name, and brings its schema up to date."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from laggard.settings import Settings
from laggard.store.database import Database
from laggard.store.embedded import Caps
from laggard.store.migrate import migrate


@contextmanager
def opened(settings: Settings) -> Iterator[Database]:
    url = settings.clickhouse
    folder = settings.data_dir / "store"
    with closing(Database.server(url) if url else Database.embedded(folder, Caps.of(settings))) as database:
        migrate(database)
        yield database
