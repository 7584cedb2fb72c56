"""Applies the numbered files in `migrations`. A released file is never edited, and every statement can run twice."""

import re
from importlib.resources import files

from laggard.errors import LaggardError
from laggard.store.database import Database


def migrations() -> dict[int, list[str]]:
    scripts = {
        int(file.name.partition("_")[0]): re.sub(r"(?m)^--.*$", "", file.read_text())
        for file in (files("laggard.store") / "migrations").iterdir()
        if file.name.endswith(".sql")
    }
    return {number: [sql for sql in scripts[number].split(";") if sql.strip()] for number in sorted(scripts)}


def migrate(database: Database) -> None:
    database.create()
    database.command(
        "CREATE TABLE IF NOT EXISTS migrations (number Int64, applied DateTime DEFAULT now()) "
        "ENGINE = MergeTree ORDER BY number"
    )
    known, applied = migrations(), {number for (number,) in database.rows("SELECT number FROM migrations")}
    if applied - known.keys():
        raise LaggardError(
            f"{database.place} has schema {max(applied)}, but this Laggard knows only {max(known)}; upgrade Laggard"
        )
    for number, statements in known.items():
        if number not in applied:
            for statement in statements:
                database.command(statement)
            database.command("INSERT INTO migrations (number) SELECT {number:Int64}", number=number)
