"""Decides which column holds each field: by `--column`, or else by its name."""

import re
from collections.abc import Callable, Iterable

from laggard.errors import LaggardError, suggestion
from laggard.files.file import File
from laggard.files.tables.fields import (
    GPU_NAMES,
    NS_IN,
    REQUEST_NAMES,
    SIGNS,
    UNITS,
    FieldNames,
    Match,
    stem,
    unit_in,
    unit_of,
    words,
)
from laggard.files.tables.statistics import parsed
from laggard.files.tables.table import FileColumn, FileTable
from laggard.files.tables.tools import LOG_TOOLS

FIELDS = tuple(dict.fromkeys((*REQUEST_NAMES.fields, *GPU_NAMES.fields)))
DATE_ORDERS = ("dmy", "mdy")
NO_COLUMN = "none"
_OF_TOOLS = {stem(name) for tool in LOG_TOOLS for name in tool.columns.values()}
_TIMED = ("start", "end", "time", "e2e", "ttft", "first_token", "queue", "load", "prefill", "decode")


def check_fields(names: Iterable[str]) -> None:
    for name in sorted(names):
        if not REQUEST_NAMES.match(name) and not GPU_NAMES.match(name) and not parsed(name).metric[0]:
            raise LaggardError(f"--column: {name[:40]!r} is not a field; {suggestion(name, FIELDS)}")


def known_names(file: File) -> Callable[[str], bool]:
    """Tells a name that is recognised, or that a flag gives."""
    flagged = {stem(split_unit(text)[0]) for text in file.options.columns.values()}

    def is_known(name: str) -> bool:
        if stem(name) in flagged or _match(name, REQUEST_NAMES) or GPU_NAMES.match(name):
            return True
        return bool(parsed(name).percentile is not None and parsed(name).metric[0])

    return is_known


def is_telling(path: str) -> bool:
    """Whether a key that is no field's usual name is needed all the same."""
    return bool(SIGNS.match(_leaf(path))) or stem(_leaf(path)) in _OF_TOOLS


def recognised(table: FileTable, names: FieldNames) -> dict[str, list[FileColumn]]:
    """For each field, the columns that go by one of its names, best first."""
    found = [(match, at, name) for at, name in enumerate(table.names) if (match := _match(name, names))]
    columns: dict[str, list[FileColumn]] = {}
    for match, at, name in sorted(found, key=lambda each: (each[0].depth, not each[0].unit, each[0].rank)):
        columns.setdefault(match.field, []).append(FileColumn(at, name, match.unit))
    return columns


def flagged(
    table: FileTable, names: FieldNames, by_number: bool = True
) -> tuple[dict[str, FileColumn | None], list[str]]:
    """The flags that are meant for this kind of log, and those of them that name no column of the table."""
    other = GPU_NAMES if names is REQUEST_NAMES else REQUEST_NAMES
    flags = table.file.options.columns
    serves_other = any(other.match(name) and not names.match(name) for name in flags)
    columns: dict[str, FileColumn | None] = {}
    absent = []
    for name, text in flags.items():
        if not (match := names.match(name)):
            continue
        column = _find(table, text, match.unit)
        by_name = column is not None and table.headed and not split_unit(text)[0].isdigit()
        if not by_name and not by_number:
            continue
        # A field that both kinds have, such as `time`, may be meant for the other file of the command.
        if serves_other and other.match(name) and not by_name and (table.headed or column is None):
            continue
        if column is None and text.strip().lower() != NO_COLUMN:
            absent.append(f"{name}={text}")
        columns[match.field] = column
    return columns, absent


def choose(table: FileTable, names: FieldNames, field_of: Callable[[str, FileColumn], str]) -> dict[str, FileColumn]:
    """Columns without a value are left out. `field_of` may overrule a name by the values, with "" for no field."""
    table.require_rows()
    given, absent = flagged(table, names)
    if absent:
        raise table.refusal(
            f"--column {absent[0][:80]} names no column of it, and {listed(table)}; "
            "check the spelling and the unit (s, ms, us or ns), or aim the flag at another file as FILE:FIELD=COLUMN"
        )
    taken = {column.position for column in given.values() if column}
    for field, name in table.tool.columns.items():
        own = (FileColumn(at, each) for at, each in enumerate(table.names) if stem(_leaf(each)) == stem(name))
        given.setdefault(field, next((column for column in own if column.position not in taken), None))
    taken |= {column.position for column in given.values() if column}
    chosen = dict(given)
    for field, columns in recognised(table, names).items():
        for column in columns:
            if column.position not in taken and table.values(column):
                chosen.setdefault(field_of(field, column), column)
    return {field: found for field in names.fields if (found := chosen.get(field)) and table.values(found)}


def tool_unit(table: FileTable, column: FileColumn) -> str:
    names = (*table.tool.columns.values(), *table.tool.timed.split())
    return table.tool.unit if stem(_leaf(column.name)) in map(stem, names) else ""


def listed(table: FileTable) -> str:
    if not table.headed:
        return f"it has {len(table.names)} columns and no header, so they go by number"
    names = [name[:40] for name in table.all_names() if name]
    return f"its columns are {', '.join(names[:20])}{' and more' if names[20:] else ''}"


def flag_for(field: str, column: FileColumn, unit: str = "") -> str:
    flag = f"{field}={column.name[:60]}{unit and ':'}{unit}"
    needs_quotes = re.search(r"[^\w.=:@-]", flag)
    return f'--column "{flag}"' if needs_quotes else f"--column {flag}"


def _match(name: str, names: FieldNames) -> Match | None:
    """A request's field may lie deep in an object, as in `usage.prompt_tokens`. `user.id` is not its id."""
    match = names.match(name)
    if not match and "." in name and names is REQUEST_NAMES and _leaf(name).lower() not in ("id", "uuid"):
        match = (match := names.match(_leaf(name))) and match._replace(depth=name.count("."))
    # `sentBytes` is no time of sending, and `load_pct` no time of loading.
    return None if match and match.field in _TIMED and match.unit not in (*NS_IN, "utc", "") else match


def _leaf(path: str) -> str:
    return path.rpartition(".")[2]


def split_unit(text: str) -> tuple[str, str]:
    name, colon, unit = text.rpartition(":")
    is_unit = colon and (unit_of(unit) in UNITS or unit_of(unit) in DATE_ORDERS)
    return (name.strip(), unit_of(unit)) if is_unit else (text.strip(), "")


def _find(table: FileTable, text: str, field_unit: str) -> FileColumn | None:
    wanted, unit = split_unit(text)
    keys: tuple[Callable[[str], object], ...] = (str, words, stem)
    places = [at for key in keys for at, name in enumerate(table.names) if key(name) == key(wanted) and words(name)]
    if ":" in wanted:  # What follows the colon is no unit, so only a header that has the colon will do.
        places = [at for at in places if ":" in table.names[at]]
    if table.separator:
        places += [at for at in range(len(table.names)) if str(at + 1) == wanted]
    if not places:
        return None
    name = table.names[places[0]]
    return FileColumn(places[0], name, unit or unit_in(name) or field_unit, flagged=True)
