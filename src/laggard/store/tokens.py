"""Keeps the embedded engine's insert tokens true across a crash."""

import contextlib
import os
import re
from pathlib import Path

from laggard.store.database import Database

_PART = re.compile(r"(?P<partition>[^_\t]+)_(?P<first>\d+)_(?P<last>\d+)_\d+(_\d+)?")
_ADDED = "1"


def reload_views(database: Database) -> None:
    """A view's tokens hold its id, which an ALTER changes until the next start. Only while nobody inserts."""
    views = "SELECT name FROM system.tables WHERE database = currentDatabase() AND engine = 'MaterializedView'"
    for (view,) in database.rows(views):
        database.command("DETACH TABLE {view:Identifier} SYNC", view=view)
        database.command("ATTACH TABLE {view:Identifier}", view=view)


def forget_torn_tokens(store: Path) -> None:
    """Before the engine starts. It writes a token down just before it commits the rows.

    Killed between the two, it would take the batch for a repeat, and acknowledge rows that it never stored.
    """
    for folder in store.glob("store/*/*/deduplication_logs"):
        with contextlib.suppress(OSError):
            parts = [part for entry in folder.parent.iterdir() if (part := _PART.fullmatch(entry.name))]
            logs = [log for log in folder.glob("deduplication_log_*.txt") if log.stat().st_size]
            if newest := max(logs, key=lambda log: (len(log.name), log.name), default=None):
                *lines, _torn = newest.read_text("latin-1").split("\n")
                while lines and _names_no_part(lines[-1], parts):
                    lines.pop()
                os.truncate(newest, sum(len(line) + 1 for line in lines))


def _names_no_part(line: str, parts: list[re.Match[str]]) -> bool:
    operation, _, rest = line.partition("\t")
    if operation != _ADDED or not (named := _PART.match(rest)):
        return False
    same_partition = (part for part in parts if part["partition"] == named["partition"])
    return not any(int(part["first"]) <= int(named["first"]) <= int(part["last"]) for part in same_partition)
