"""`--column` and `--time-zone`: what they say of each file."""

import argparse
import os
import re
from datetime import UTC, timedelta, timezone, tzinfo
from pathlib import Path
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from laggard.errors import LaggardError
from laggard.files.file import Options
from laggard.files.tables.columns import check_fields
from laggard.runtime.config.flow_rules import FlowRules

_OFFSET = re.compile(r"(?:UTC|GMT)?([+-])([01]?\d)(?::?([0-5]\d))?", re.IGNORECASE | re.ASCII)
_LOCAL_ZONE = Path("/etc/localtime")


def options_by_source(args: argparse.Namespace, flow: FlowRules) -> dict[str, Options]:
    """A flag that names a file outranks one that names none."""
    sources: list[str] = list(dict.fromkeys(args.sources))
    columns: dict[str | None, dict[str, str]] = {source: {} for source in (None, *sources)}
    zones: dict[str | None, tzinfo] = {}
    for flag in args.column or ():
        target, _, column = flag.partition("=")
        file, _, name = target.rpartition(":")
        if not name.strip() or not column.strip():
            raise LaggardError(f"--column {flag[:80]!r} lacks a part; write it as [FILE:]FIELD=COLUMN[:UNIT]")
        for source in _named(file, sources, "--column"):
            if columns[source].setdefault(name.strip().lower(), column) != column:
                raise LaggardError(f"--column gives {name[:40]!r} twice; give it once, or put FILE: before each")
    check_fields({name for own in columns.values() for name in own})
    for flag in args.time_zone or ():
        file, _, name = flag.rpartition("=")
        zones |= dict.fromkeys(_named(file, sources, "--time-zone"), parse_zone(name))
    return {
        source: Options(columns[None] | columns[source], zones.get(source, zones.get(None)), flow) for source in sources
    }


def _named(file: str, sources: list[str], flag: str) -> list[str | None]:
    """None stands for every source."""
    if not file:
        return [None]
    found = [each for each in sources if Path(each) == Path(file)] or [e for e in sources if Path(e).name == file]
    if not found:
        raise LaggardError(f"{flag} names {file[:80]!r}, which is not a source; give a source's path or base name")
    return list(found)


def parse_zone(name: str) -> tzinfo:
    if name.upper() in ("UTC", "GMT", "Z"):
        return UTC
    if match := _OFFSET.fullmatch(name):
        offset = timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
        return timezone(-offset if match[1] == "-" else offset)
    try:
        return _local_zone() if name.lower() == "local" else ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise LaggardError(
            f"{name[:40]!r} is not a time zone that this machine knows; write it like Asia/Tokyo, +09:00 or UTC"
        ) from None


def _local_zone() -> tzinfo:
    """With its rules: today's offset is wrong for a log from the other half of the year."""
    if name := os.environ.get("TZ", "").lstrip(":"):
        return ZoneInfo(name)
    if not _LOCAL_ZONE.exists():
        return UTC
    with _LOCAL_ZONE.open("rb") as rules:
        return ZoneInfo.from_file(rules, key="local time")
