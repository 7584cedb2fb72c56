"""Keeps the embedded engine's insert tokens true across a crash or a failed write."""

import contextlib
import os
import re
import time
from itertools import takewhile
from pathlib import Path

from laggard.store.database import Database

_PART = re.compile(r"(?P<partition>[^_\t]+)_(?P<first>\d+)_(?P<last>\d+)_\d+(_\d+)?")
_ADDED, _DROPPED = "1", "2"
_BROKEN = "broken-on-start_"


def reload_views(database: Database) -> None:
    """A view's tokens hold its id, which an ALTER changes until the next start. Only while nobody inserts."""
    views = "SELECT name FROM system.tables WHERE database = currentDatabase() AND engine = 'MaterializedView'"
    for (view,) in database.rows(views):
        database.command("DETACH TABLE {view:Identifier} SYNC", view=view)
        database.command("ATTACH TABLE {view:Identifier}", view=view)


def forget_torn_tokens(store: Path) -> list[Path]:
    """While no table is loaded. Or the engine would take a batch for a repeat, and acknowledge rows that it lacks.

    Returns the parts that it had found broken since the last call.
    """
    set_aside = []
    for folder in store.glob("store/*/*/deduplication_logs"):
        with contextlib.suppress(OSError):
            logs = [log for log in folder.glob("deduplication_log_*.txt") if log.stat().st_size]
            if newest := max(logs, key=lambda log: (len(log.name), log.name), default=None):
                _cut_uncommitted(newest)
    for broken in list(store.glob(f"store/*/*/detached/{_BROKEN}*")):
        with contextlib.suppress(OSError):
            name = broken.name.removeprefix(_BROKEN).partition("_try")[0]
            for log in broken.parents[1].glob("deduplication_logs/*.txt"):
                _mark_dropped(log, name)
            # Only now, and then never again: a later part may get the same name.
            set_aside.append(broken.rename(broken.with_name(f"broken_{name}_try{time.time_ns() // 10**6}")))
    return set_aside


def _cut_uncommitted(log: Path) -> None:
    """The engine writes a token down just before it commits the rows, and reads no further than a torn line."""
    parts = [part for entry in log.parents[1].iterdir() if (part := _PART.fullmatch(entry.name))]
    *lines, _torn = log.read_text("latin-1").split("\n")
    lines = list(takewhile(lambda line: line.count("\t") == 2, lines))
    while lines and _names_no_part(lines[-1], parts):
        lines.pop()
    os.truncate(log, sum(len(line) + 1 for line in lines))


def _mark_dropped(log: Path, part: str) -> None:
    """One byte is changed in place, which needs no room and cannot be torn."""
    with log.open("r+b", buffering=0) as file:
        for added in re.finditer(rf"(?m)^{_ADDED}\t{re.escape(part)}\t".encode(), file.read()):
            os.pwrite(file.fileno(), _DROPPED.encode(), added.start())
        os.fsync(file.fileno())


def _names_no_part(line: str, parts: list[re.Match[str]]) -> bool:
    operation, _, rest = line.partition("\t")
    if operation != _ADDED or not (named := _PART.match(rest)):
        return False
    same_partition = (part for part in parts if part["partition"] == named["partition"])
    return not any(int(part["first"]) <= int(named["first"]) <= int(part["last"]) for part in same_partition)
