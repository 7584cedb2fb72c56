"""`laggard move`: from the embedded store to a server."""

import argparse
from dataclasses import replace

from laggard.cli.extras import require
from laggard.cli.parser import settings_of
from laggard.cli.terminal import Progress, table
from laggard.errors import LaggardError
from laggard.runtime.folders import locked


def move(args: argparse.Namespace) -> int:
    settings = settings_of(args)
    if not settings.clickhouse:
        raise LaggardError("no server is named; add --clickhouse URL")
    require("collector")
    from laggard.collector.upgrade import take_unfinished
    from laggard.store.embedded.engine import embedded_folder
    from laggard.store.moving import move_store
    from laggard.store.opening import opened

    if not (embedded_folder(settings) / "metadata").is_dir():
        raise LaggardError(f"{settings.data_dir} holds no store; give the collector's folder with --data")
    with (
        locked(settings.data_dir, "collector"),
        Progress() as progress,
        opened(replace(settings, clickhouse="", cluster="", retention={}), capped=False, tell=progress) as source,
        opened(settings, tell=progress) as target,
    ):
        take_unfinished(source, settings.data_dir, progress)
        tables = list(move_store(source, target, lambda so_far: progress(f"{so_far.table}: {so_far.rows:,} rows")))
    rows = [(each.table, *(f"{n:,}" for n in (each.rows, each.copied, each.expired))) for each in tables]
    print(*table([("table", "verified", "copied now", "past retention"), *rows]), sep="\n")
    print(f"\nThey are on {target.place}. Start the collector with the same --clickhouse, and --evaluate.")
    print(f"{embedded_folder(settings)} still has its rows; delete it when you no longer want it.")
    return 0
