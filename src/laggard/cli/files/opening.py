"""The files of a command, as `--column` and `--time-zone` describe them and the other flags narrow them."""

import argparse
import gc
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, timedelta, timezone, tzinfo
from pathlib import Path
from typing import NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from laggard.cli.parser import settings_of
from laggard.cli.sources import selection_of
from laggard.cli.terminal import Progress, say
from laggard.diagnosis.blocks import ColumnRecords, RecordBlock
from laggard.errors import LaggardError
from laggard.files.file import Options
from laggard.files.inputs import Inputs, open_inputs
from laggard.files.load import blocks, describe_files
from laggard.files.runs import unknown_run
from laggard.files.tables.columns import check_fields
from laggard.records.evidence import described_range
from laggard.records.own_figures import OnlySummary
from laggard.records.rows import Process, Records
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.records.times import PROCESS_SILENT
from laggard.reports.of_files.summary import latest, selected, within
from laggard.reports.wording import file_lines
from laggard.runtime.config.flow_rules import FlowRules, parse_flow_rules

_OFFSET = re.compile(r"(?:UTC|GMT)?([+-])([01]?\d)(?::?([0-5]\d))?", re.IGNORECASE | re.ASCII)
_LOCAL_ZONE = Path("/etc/localtime")


class Files(NamedTuple):
    inputs: Inputs
    run: str | None
    progress: Progress
    selection: Selection

    def parts(self, time: TimeRange, to_store: bool = False) -> Iterator[tuple[RecordBlock, Records]]:
        """Each whole block, with what of it is in the time range, the run and the selection."""
        return ((block, chosen.records) for block, chosen in self.column_parts(time, to_store))

    def column_parts(self, time: TimeRange, to_store: bool = False) -> Iterator[tuple[RecordBlock, ColumnRecords]]:
        runs, processes = self.inputs.runs, list[Process]()
        for block in self._blocks(time, to_store):
            chosen = block.rows
            if time != TimeRange():
                if chosen.requests.tally("clock").keys() - {"epoch"}:
                    raise LaggardError("these requests have no dates; leave out --since, --start and --end")
                ends_ns, others = chosen.requests.ints("end_ns"), within(chosen.others, time)
                others.processes = _described(chosen.others.processes, time, has_some=bool(processes))
                is_within = (ends_ns >= time.start_ns) & (ends_ns < time.end_ns)
                chosen = ColumnRecords(chosen.requests.take(is_within), others)
            block.processes = processes = latest(processes + chosen.others.processes, "processes")
            if self.run is not None:
                chosen = ColumnRecords.of(runs.split(chosen.records).get(runs.find(self.run) or "", Records()))
            if self.selection != Selection():
                chosen = ColumnRecords.of(selected(chosen.records, self.selection))
            yield block, chosen
        if self.run is not None and not runs.find(self.run):
            raise unknown_run(runs.names, self.run)

    def _blocks(self, time: TimeRange, to_store: bool) -> Iterator[RecordBlock]:
        try:
            yield from blocks(self.inputs, self.progress, to_store)
        except OnlySummary as summary:
            if time != TimeRange() or self.selection != Selection():
                raise LaggardError(
                    f"a summary cannot be narrowed; leave out the range or filter, or {summary.fix}"
                ) from None
            raise

    def say_notes(self) -> None:
        self.progress.clear()
        for line in file_lines(describe_files(self.inputs)):
            say(line)


def _described(rows: list[Process], time: TimeRange, has_some: bool) -> list[Process]:
    """A short range may fall between two rows of a process, and a recording may have only one."""
    near, far = time.widened(PROCESS_SILENT, 0), described_range(time)
    found = [row for row in rows if near.holds(row.t_ns)]
    return found if found or has_some else [row for row in rows if far.holds(row.t_ns)]


@contextmanager
def open_files(args: argparse.Namespace) -> Iterator[Files]:
    options = options_by_source(args, parse_flow_rules(settings_of(args).flow))
    usual = gc.get_threshold()
    gc.set_threshold(500_000)  # Rows make no cycles, and looking for some among them slows a large log.
    try:
        with Progress() as progress, open_inputs(options, progress) as inputs:
            yield Files(inputs, args.run, progress, selection_of(args))
    finally:
        gc.set_threshold(*usual)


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
        source: Options(columns[None] | columns[source], zones.get(source, zones.get(None)), flow, args.run)
        for source in sources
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
