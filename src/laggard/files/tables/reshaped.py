"""Tables whose rows are not yet one request or one reading each, or whose time is in two columns."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import filterfalse

from laggard.files.tables.batches import Line
from laggard.files.tables.columns import recognised
from laggard.files.tables.fields import SIGNS, stem
from laggard.files.tables.statistics import sums_up_requests
from laggard.files.tables.table import FileTable, Skip
from laggard.files.tables.tools import JMETER, K6, tool_of

Reshape = Callable[[Iterator[Line]], Iterator[Line]]

_K6_METRICS = list(K6.columns.values())
_OF_REQUESTS = {"request", "result", "sample", "response", "meta", "config"}
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d(:\d\d([.,]\d+)?)?\s?([ap]\.?m\.?)?", re.IGNORECASE)


class Reshaped(FileTable):
    has_totals = False  # Whether the table had rows of totals, which are left out.

    def __init__(self, table: FileTable, reshape: Reshape, first_names: Sequence[str] = ()) -> None:
        super().__init__(table.file, [*first_names, *table.names], table.headed, table.separator)
        self._table, self._reshape, self.tool, self.unit = table, reshape, table.tool, table.unit

    def rows(self, skip: Skip = lambda line, why: None) -> Iterator[Line]:
        return self._reshape(self._table.rows(skip))

    def all_names(self) -> list[str]:
        return list(dict.fromkeys([*self.names, *self._table.all_names()]))

    def place(self, line: int) -> str:
        return self._table.place(line)


def reshaped(table: FileTable) -> FileTable:
    at = {stem(name): place for place, name in reversed(list(enumerate(table.names)))}
    metric, value = at.get("metricname", at.get("metric")), at.get("metricvalue", at.get("datavalue"))
    if metric is not None and value is not None and re.search("http_req|vus_max", table.file.head, re.IGNORECASE):
        return Reshaped(table, partial(_k6_requests, metric, value), _K6_METRICS)
    if tool_of(table.names, [JMETER]) is JMETER and {"label", "responsemessage", "threadname"} <= at.keys():
        return Reshaped(table, partial(_jmeter_requests, table, at["label"], at["responsemessage"], at["threadname"]))
    if {"done", "evalcount"} <= at.keys():  # Ollama streams a line for each token, and the times in the last one.
        return Reshaped(table, lambda rows: (row for row in rows if row[1][at["done"]].lower() != "false"))
    date, time = at.get("date", at.get("day")), at.get("time")
    if date is not None and time is not None:
        table = Reshaped(table, partial(_dated, date, time))
    return _without_totals(table)


def _without_totals(table: FileTable) -> FileTable:
    """A log of requests may begin or end with a record that sums them up."""
    signs = recognised(table, SIGNS)
    totals = [at for at, name in enumerate(table.names) if sums_up_requests([(name,)])]
    totals += [column.position for column in signs.get("run_size", ()) if "requests" in column.name.lower()]
    # Among other kinds than requests, a `summary` is what the prompt asks for.
    kinds = [
        column.position
        for column in signs.get("kind", ())
        if {cell for _, cell in table.values(column)} - _OF_REQUESTS == {"summary"}
    ]

    def is_total(row: Line) -> bool:
        return any(row[1][at] for at in totals) or any(row[1][at] == "summary" for at in kinds)

    if not 0 < 2 * sum(map(is_total, table.sample)) < len(table.sample):
        return table
    table.file.note_once("Records that sum up requests were left out.")
    requests = Reshaped(table, partial(filterfalse, is_total))
    requests.has_totals = True
    return requests


def _k6_requests(metric: int, value: int, rows: Iterator[Line]) -> Iterator[Line]:
    """k6 writes a row for each metric, and those of one request together."""
    request: Line | None = None
    for line, cells in rows:
        if (name := cells[metric].strip().lower()) not in _K6_METRICS or not cells[value]:
            continue
        if name == _K6_METRICS[0]:
            yield from [request] if request else []
            request = line, [""] * len(_K6_METRICS) + cells
        if request and not request[1][place := _K6_METRICS.index(name)]:
            request[1][place] = cells[value][:1] if name == K6.columns["error"] else cells[value]  # Such as 1.000000
    yield from [request] if request else []


def _jmeter_requests(table: FileTable, label: int, message: int, thread: int, rows: Iterator[Line]) -> Iterator[Line]:
    """A transaction adds up requests, and a redirect's steps follow their request as `LABEL-0` and so on."""
    parent = "", ""
    for line, cells in rows:
        name, _, number = cells[label].rpartition("-")
        if cells[message].lower().startswith("number of samples in transaction"):
            table.file.note_once("Transactions were left out, since their requests have rows of their own.")
        elif cells[label].lower().startswith("debug sampler"):
            table.file.note_once("Debug samplers were left out.")
        elif number.isdigit() and (name, cells[thread]) == parent:
            table.file.note_once("The sub-results of a request were left out.")
        else:
            parent = cells[label], cells[thread]
            yield line, cells


def _dated(date: int, time: int, rows: Iterator[Line]) -> Iterator[Line]:
    for line, cells in rows:
        if _TIME_OF_DAY.fullmatch(cells[time].strip()):
            cells[time] = f"{cells[date].strip()} {cells[time].strip()}"
        yield line, cells
