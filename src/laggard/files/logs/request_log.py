"""Anyone's own log of requests, as CSV or JSON. `docs/reference/file-formats.md` has the rules."""

import re
from collections.abc import Iterator

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.files.file import File, Reader, Row
from laggard.files.json_values import holds_objects
from laggard.files.logs.faults import Faults
from laggard.files.logs.kinds import check_rows_are_no_intervals, check_rows_are_requests, parts_of, tool_that_wrote
from laggard.files.logs.labels import COUNTS, Labeller, is_true, outcome_reader
from laggard.files.logs.logged import LoggedRequests, Origin
from laggard.files.logs.marks import LISTS, Marker
from laggard.files.logs.times import LENGTHS, MARKS, STAMPS, LogTimes
from laggard.files.tables.batches import Batch
from laggard.files.tables.columns import NO_COLUMN, choose, flag_for, is_telling, known_names, listed, recognised
from laggard.files.tables.csv_table import csv_table
from laggard.files.tables.fields import REQUEST_NAMES, stem
from laggard.files.tables.json_table import JsonTable
from laggard.files.tables.moments import is_dated, is_list
from laggard.files.tables.numbers import Numbers
from laggard.files.tables.reshaped import reshaped
from laggard.files.tables.table import FileColumn, FileTable
from laggard.records.rows import MAX_LABEL_CHARS, RUN

_TIMES = ("time", *STAMPS, *MARKS, *LENGTHS)
# Any one of these sets of fields gives a request's latency.
_ENOUGH = (
    *({"e2e"}, {"start", "end"}, {"chunk_times"}, {"queue", "prefill", "decode"}),
    *({first, rest} for first in ("ttft", "first_token") for rest in ("gaps", "decode")),
)
_MOMENTS_IF_DATED = {"requesttime": "start", "responsetime": "end"}
_WARM_UP = re.compile(r"warm[_ -]?up", re.IGNORECASE)


def recognises(file: File) -> bool:
    return holds_objects(file) or csv_table(file, known_names(file)) is not None


def read(file: File) -> Iterator[Row]:
    is_known = known_names(file)
    table: FileTable = csv_table(file, is_known) or JsonTable(file, lambda path: is_known(path) or is_telling(path))
    if isinstance(table, JsonTable):
        table.require_rows()  # It learns its names by reading.
    table = reshaped(table)
    table.tool = tool_that_wrote(table)
    check_rows_are_requests(table)
    parts = parts_of(table)
    for part in parts or [""]:
        yield from _requests(table, part, _columns(table, tuple(f"{other}." for other in parts if other != part)))
    file.tool = "" if table.tool.name in ("nginx", "Envoy") else table.tool.name
    file.notes += filter(None, [table.tool.note])


def _requests(table: FileTable, part: str, columns: dict[str, FileColumn]) -> Iterator[Row]:
    """Each `part` of the rows is a run."""
    file = table.file
    numbers = Numbers(table, (column for field, column in columns.items() if field in (*_TIMES, *COUNTS)))
    times = LogTimes(table, columns, numbers)
    check_rows_are_no_intervals(table, columns, times.interval_ns)
    is_untimed = not _gives_latency(columns)
    outcome_of, marker = outcome_reader(table, columns), Marker(times, columns, file.saved_ns, is_untimed)
    labeller = Labeller(columns, numbers)
    file.notes.insert(0, _choice(columns, times))
    origin, warm_ups = Origin(file.content_hash, part, times.clock, table.tool.engine, is_untimed), 0
    # Runs, chunks and waits go with single requests.
    is_plain = not part and RUN not in columns and times.times.keys().isdisjoint(("load", *LISTS))
    for batch in table.batches(table.skip):
        faults = Faults(left_out := _warm_ups(batch, columns))
        warm_ups += int(left_out.sum())
        outcomes = outcome_of(batch, faults)
        marks = marker.marks(batch, outcomes.where("completed".__eq__), faults)
        for place, why in faults.in_order():
            table.skip(int(batch.lines[place]), why)
        kept = np.flatnonzero(faults.sound)
        ids = batch.cells(columns["id"].position).take(kept).cut(2 * MAX_LABEL_CHARS) if "id" in columns else None
        counts, labels = labeller.counts(batch, kept), labeller.labels(batch, kept)
        requests = LoggedRequests(origin, batch.lines[kept], ids, marks.take(kept), outcomes.take(kept), counts, labels)
        yield from [requests] if is_plain else requests.with_traces_and_waits()
    if warm_ups:
        file.notes.append(f"Warm-up rows left out: {warm_ups:,}.")
    for field, count in (labeller.unread + marker.unread).items():
        kind = "counts" if field in COUNTS else "times"
        file.notes.append(f"Values in {columns[field]} that are not {kind}, and were left unmeasured: {count:,}.")


def _columns(table: FileTable, others: tuple[str, ...]) -> dict[str, FileColumn]:
    """Chooses each field's column, ignoring those whose names begin with any of `others`."""

    def field_of(field: str, column: FileColumn) -> str:
        return "" if column.name.startswith(others) else _field_by_values(table, field, column)

    columns = choose(table, REQUEST_NAMES, field_of)
    if stamp := columns.pop("time", None):
        _place_stamp(table, columns, stamp)
    if _gives_latency(columns):
        return columns
    fix = f"{listed(table)}; if one is a single request's whole latency, name it like --column e2e=COLUMN:UNIT"
    fix += ", or its ends with --column start=COLUMN --column end=COLUMN"
    if "ttft" in columns and "end" not in columns:
        table.file.notes.append(f"Only the first token's time was found, and no end: {fix}.")
        return columns
    found = f" beside {', '.join(columns)}" if columns else ""
    by_name = recognised(table, REQUEST_NAMES)
    if "e2e" in by_name and not table.values(by_name["e2e"][0]):
        found += f" ({by_name['e2e'][0]} is empty)"
    or_gpus = "" if table.headed else ", or for a GPU log --column time=COLUMN --column sm_clock=COLUMN"
    raise table.refusal(f"no latency was found{found}, and {fix}{or_gpus}", table.first_line)


def _gives_latency(columns: dict[str, FileColumn]) -> bool:
    return any(fields <= columns.keys() for fields in _ENOUGH)


def _field_by_values(table: FileTable, field: str, column: FileColumn) -> str:
    cells = [cell for _, cell in table.values(column)]
    if field == "e2e" and stem(column.name) in _MOMENTS_IF_DATED and is_dated(table, column):
        return _MOMENTS_IF_DATED[stem(column.name)]
    is_other = (
        (field == "id" and 2 * len(set(cells)) <= len(cells))  # Of a worker or a session.
        or (field == "load" and not _is_ollamas_load(table, column))
        or (field in ("e2e", "ttft") and all(cell.startswith("[") for cell in cells))
        or (field == "gaps" and not any(map(is_list, cells)))  # A mean.
        or (field in ("time", *STAMPS, *MARKS) and not any(re.search(r"\d", cell) for cell in cells))
        or (field == "route" and stem(column.name) == "request" and not any(" HTTP/" in cell for cell in cells))
    )
    return "" if is_other else field


def _is_ollamas_load(table: FileTable, column: FileColumn) -> bool:
    """Another `load` may be a rate, or a time that the latency does not include."""
    return "duration" in column.name.lower() or bool(column.unit and "evalcount" in map(stem, table.names))


def _place_stamp(table: FileTable, columns: dict[str, FileColumn], stamp: FileColumn) -> None:
    """A column such as `timestamp` does not say which end of the request it is."""
    missing = [field for field in STAMPS if field not in columns]
    if not stamp.flagged and any(table.file.options.columns.get(field, "").lower() == NO_COLUMN for field in missing):
        return
    if len(missing) == 1 and not _gives_latency(columns):
        # Beside a start it may be any moment, such as when the file was written; only dates are trusted as the end.
        if missing == ["start"] or stamp.flagged or is_dated(table, stamp):
            columns[missing[0]] = stamp
    elif len(missing) == 2:
        columns[table.tool.stamp] = stamp
    if stamp in columns.values():
        side, other = ("start", "end") if columns.get("start") == stamp else ("end", "start")
        doubt = f"; if it is the {other}, give {flag_for(other, stamp)}" if table.tool.stamp == "start" else ""
        table.file.notes.append(f"Took {stamp} as the {side}{doubt}.")


def _warm_ups(batch: Batch, columns: dict[str, FileColumn]) -> Array:
    found = np.zeros(batch.lines.size, bool)
    if flag := columns.get("warmup"):
        found |= batch.cells(flag.position).coded().where(lambda cell: _is_warm_up(cell, flag))
    if run := columns.get(RUN):
        found |= batch.cells(run.position).coded().where(_WARM_UP.fullmatch)
    return found


def _is_warm_up(cell: str, column: FileColumn) -> bool:
    return bool(_WARM_UP.fullmatch(cell.strip())) or (is_true(cell) and "phase" not in column.name.lower())


def _choice(columns: dict[str, FileColumn], times: LogTimes) -> str:
    parts = []
    for field in REQUEST_NAMES.fields:
        if field in times.times or (field in columns and field not in _TIMES):
            source = "" if columns[field].name == field else f" from {columns[field]}"
            parts.append(f"{field}{source}" + (f" ({times.times[field].told})" if field in times.times else ""))
    return f"Read {', '.join(parts)}."


READER = Reader("request log", recognises, read)
