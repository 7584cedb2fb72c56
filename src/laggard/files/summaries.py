"""Reads the counts and percentiles of results that hold no single requests: JSON, tables of runs and printed text."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice, pairwise
from typing import Any, NoReturn

from laggard.files.file import File, Reader
from laggard.files.json_values import Path, holds_objects, json_values, leaves
from laggard.files.runs import MAX_RUNS, run_name
from laggard.files.tables.columns import flag_for, split_unit
from laggard.files.tables.fields import NS_IN, FieldNames, stem, unit_of
from laggard.files.tables.numbers import MAX_DURATION_NS, Numbers, duration_reader, number_reader, readable, with_point
from laggard.files.tables.statistics import MEAN, Statistic, parsed, readings
from laggard.files.tables.table import FileColumn, FileTable
from laggard.files.tables.tools import LOCUST, SGLANG, SUMMARY_TOOLS, UNKNOWN, VLLM, Tool, tool_of
from laggard.records.own_figures import MAX, OnlySummary, OwnFigures

MAX_FIGURES = 200_000
_COUNTS = FieldNames(
    {
        "completed": "completed_requests num_completed_requests successful_requests success_count requests_ok "
        "num_success n_success successful succeeded success ok n_ok",
        "failed": "failed_requests num_error_requests error_request_count number_errors failure_count failures_count "
        "error_count failed_count num_errors num_failed n_errors n_failed errors failures",
        "requests": "total_requests request_count num_requests n_requests num_prompts requests_total samples count n "
        "http_reqs_count",
        "success_rate": "",
        "error_rate": "failure_rate http_req_failed http_req_failed_rate error",
    }
)
_RATES = {"completed": "success_rate", "failed": "error_rate"}
_NOT_A_RUN = re.compile(r"warm_?up.*|.*config|failures|server_info|slos?|thresholds?|targets?", re.IGNORECASE)
_PRINTED_TITLE = re.compile(r"Serving\sBenchmark\sResult", re.IGNORECASE)
_PRINTED_FIGURE = re.compile(r"([A-Z][\w\s./()-]{1,60}):[\s\"]+([\d.]+)\W*$")
_BY_METRIC = re.compile(r'^"?metric"?([,;\t|])\s*"?(avg|mean|value|min|p\d\d)\b', re.IGNORECASE | re.MULTILINE)
_HTTP_METHODS = ("get", "post", "put", "patch", "delete")


def of_json(file: File, tool: Tool = UNKNOWN) -> OnlySummary:
    values = json_values(file, lambda line, why: file.note_once("Lines that are not JSON were left out."))
    return _summary(file, (value for _, value in values), tool)


def of_table(table: FileTable) -> OnlySummary:
    """Each row is a run."""
    if not table.separator:
        return of_json(table.file)
    columns = [FileColumn(at, name) for at, name in enumerate(table.names)]
    figures = [each for each in columns if parsed(each.name).percentile or _COUNTS.match(each.name)]
    numbers = Numbers(table, columns)
    readers = {each.position: numbers.reader(each, whole=not parsed(each.name).percentile) for each in figures}
    rows: list[dict[str, Any]] = []
    for _, cells in islice(
        table.rows(lambda _, why: table.file.note_once(f"A row was left out, since {why}.")),
        MAX_FIGURES // len(columns) + 1,
    ):
        rows.append(dict(zip(table.names, cells, strict=True)))
        for at, read in readers.items():
            with suppress(ValueError):
                rows[-1][table.names[at]] = read(cells[at])
    rows = [row for row in rows if not _says(row, ("total", "aggregated"))] or rows
    if tool_of(table.names, [LOCUST]) is LOCUST and (http := [row for row in rows if _says(row, _HTTP_METHODS)]):
        # Scripts report TTFT and token counts as kinds of request too.
        if others := len(rows) - len(http):
            table.file.notes.append(f"Rows that are not of HTTP requests, and were left out: {others:,}.")
        rows = http
    return _summary(table.file, rows)


def of_statistics(table: FileTable, names: list[str]) -> OnlySummary:
    """Each row is the statistic of one run that `names` has in its place."""
    rows = [cells for _, cells in table.sample]
    read = number_reader(cell for cells in rows for cell in cells)
    run: dict[str, dict[str, Any]] = {title: {} for title in table.names}
    for name, cells in zip(names, rows, strict=True):
        for title, cell in zip(table.names, cells, strict=False):
            run[title][name] = next(iter(readable(read, [cell])), cell)
    return _summary(table.file, [run])


def _says(row: dict[str, Any], words: tuple[str, ...]) -> bool:
    return any(str(cell).strip().lower() in words for cell in row.values())


def _is_printed(file: File) -> bool:
    return bool(_PRINTED_TITLE.search(file.head)) and not holds_objects(file)


def _read_printed(file: File) -> NoReturn:
    runs: list[dict[str, str]] = []
    is_open = False
    for _, line in file.lines():
        if _PRINTED_TITLE.search(line):
            runs.append({})
            is_open = True
        elif "=====" in line:
            is_open = False
        elif is_open and (figure := _PRINTED_FIGURE.search(line[-200:])):
            runs[-1][figure[1]] = figure[2]
    raise _summary(file, runs, SGLANG if "retokenized" in file.head else VLLM)


def _read_by_metric(file: File) -> NoReturn:
    """Each row is a metric. GenAI-Perf and AIPerf put several such tables in one file."""
    separator = match[1] if (match := _BY_METRIC.search(file.head)) else ","
    try:
        rows = [row for row in csv.reader(file.head.splitlines(), delimiter=separator, skipinitialspace=True) if row]
    except csv.Error:
        raise file.refusal("a table of metrics that is not valid CSV; save it again") from None
    read, header = number_reader(cell for row in rows for cell in row[1:]), list[str]()
    run: dict[str, dict[str, Any]] = {}
    for name, *cells in rows:
        if stem(name) == "metric":
            header = cells
        elif any(cells) and name in run and any(parsed(name).metric):
            raise file.refusal(f"has several rows for {name[:40]!r}; give a table with a row for each run or request")
        for title, cell in zip(header, cells, strict=False):
            run.setdefault(name, {})[title] = next(iter(readable(read, [cell])), cell)
    raise _summary(file, [run])


def _summary(file: File, records: Iterable[Any], tool: Tool = UNKNOWN) -> OnlySummary:
    values = dict(islice((each for at, record in enumerate(records) for each in leaves(record, (at,))), MAX_FIGURES))
    if tool is UNKNOWN:
        tool = tool_of({key for path in values for key in path if isinstance(key, str)}, SUMMARY_TOOLS)
    fix, runs = tool.detail or UNKNOWN.detail, _Runs(file, tool, values).found()
    if len(runs) > 10 * MAX_RUNS or len(values) == MAX_FIGURES:
        raise file.refusal(f"summaries of over {10 * MAX_RUNS:,} runs or intervals, or too many figures; {fix}")
    if not runs:
        return OnlySummary(file.name, f"it gives no percentile of a latency that it names, so {fix}")
    for metric, levels in (each for run in runs for each in run.latency_ms.items()):
        if any(levels[lower] > 1.5 * levels[higher] for lower, higher in pairwise(sorted(levels))):
            raise file.refusal(
                f"a summary in which a higher percentile of {metric} has a far lower value; "
                "save it in one unit, and without thousands separators"
            )
    notes = [f"{file.name}: {tool.name or 'a summary'}.", *file.notes, tool.note]
    return OnlySummary(file.name, fix, runs, [" ".join(filter(None, notes))])


class _Runs:
    def __init__(self, file: File, tool: Tool, values: dict[Path, Any]) -> None:
        self._file, self._tool, self._values = file, tool, values
        given = {field: split_unit(text) for field, text in {**tool.columns, **file.options.columns}.items()}
        # A flag may name any percentile of a latency. The usual names then do not count for that latency.
        self._given = {
            parsed(name).subject: (parsed(field).metric[0] or field, unit) for field, (name, unit) in given.items()
        }
        self._taken = {field for field, _ in self._given.values()}
        self._latencies: defaultdict[Path, dict[str, dict[float, float]]] = defaultdict(dict)
        self._counts: defaultdict[Path, dict[str, float]] = defaultdict(dict)

    def found(self) -> list[OwnFigures]:
        figures = list(filter(None, map(self._meaning, self._values)))
        # One run's 1.0 may be a count, a share or a percentage. The other runs' values tell which.
        peers: defaultdict[tuple[str, str | int], list[float]] = defaultdict(list)
        for _, _, field, _, path in figures:
            peers[field, path[-1]] += readable(with_point, [str(self._values[path])])
        in_percent = {key for key, numbers in peers.items() if max(numbers, default=0) > 1}
        shares = {key for key, numbers in peers.items() if any(0 < number < 1 for number in numbers)} - in_percent
        subjects: dict[tuple[Path, str], str] = {}
        for _, run, field, statistic, path in sorted(figures, key=lambda figure: figure[0]):
            with suppress(ValueError, OverflowError):
                if field in _COUNTS.fields:
                    rate = _RATES.get(field, field) if (field, path[-1]) in shares else field
                    self._add_count(run, rate, path, (field, path[-1]) in in_percent)
                elif subjects.setdefault((run, field), statistic.subject) == statistic.subject:
                    self._add_latency(run, field, statistic, path)
        # Beside a whole record's figures, those below it only divide it.
        places = dict.fromkeys(run for _, run, *_ in figures if self._has_percentile(run))
        runs = [run for run in places if not any(run[:length] in places for length in range(1, len(run)))]
        about: defaultdict[Path, dict[str, Any]] = defaultdict(dict)
        for path, value in self._values.items():
            about[path[:-1]][str(path[-1])] = value
        return [
            OwnFigures(
                run_name(at, about[run], run) if len(runs) > 1 else "", *self._outcomes(run), self._latencies[run]
            )
            for at, run in enumerate(runs)
        ]

    def _has_percentile(self, run: Path) -> bool:
        return any(min(levels) < MAX for levels in self._latencies.get(run, {}).values())

    def _meaning(self, path: Path) -> tuple[int, Path, str, Statistic, Path] | None:
        """For the value at this path: the rank of its name, its run, its field, its statistic and the path."""
        for run, statistic in readings(path):
            subject = statistic.subject.replace("count_count", "count")  # As in `Request Count (count)`.
            count, (field, unit) = _COUNTS.match(subject), self._given.get(subject, ("", ""))
            usual, rank = (count.field, count.rank) if count else statistic.metric
            field = field or ("" if usual in self._taken else usual)
            is_count = field in _COUNTS.fields and statistic.percentile in (None, MEAN)
            if is_count or (field and field not in _COUNTS.fields and statistic.percentile):
                is_run = not any(_NOT_A_RUN.fullmatch(str(key)) for key in run)
                return (rank, run, field, statistic._replace(unit=unit or statistic.unit), path) if is_run else None
        return None

    def _add_count(self, run: Path, field: str, path: Path, in_percent: bool) -> None:
        text = str(self._values[path])
        number, is_percent = with_point(text.rstrip("% ")), re.search("%|pct|percent", f"{text}{path[-1]}".lower())
        if field.endswith("_rate"):
            number /= 100 if is_percent or in_percent else 1
        if 0 <= number <= 1 if field.endswith("_rate") else 0 <= number < 2**53 and number.is_integer():
            self._counts[run].setdefault(field, number)

    def _add_latency(self, run: Path, metric: str, statistic: Statistic, path: Path) -> None:
        stated = (self._values.get((*path[:depth], key)) for depth in (-1, -2, 1) for key in ("unit", "time_unit"))
        unit = next(filter(NS_IN.__contains__, (statistic.unit, *map(unit_of, map(str, stated)), self._tool.unit)), "")
        text = str(self._values[path])
        if not unit and text[-1:].isdigit() and 0 < with_point(text) < MAX_DURATION_NS:
            name = ".".join(map(str, path[-1 if parsed(str(path[-1])).subject else -2 :]))
            raise self._file.refusal(
                f"a summary, and nothing in it shows the unit of {text[:30]} in `{name[:60]}`; "
                f"give {flag_for(metric, FileColumn(0, name), 'UNIT')} with s, ms, us or ns as UNIT"
            )
        if ns := duration_reader(with_point, unit)(text):  # Tools write 0 for what they did not measure.
            self._latencies[run].setdefault(metric, {}).setdefault(statistic.percentile or 0, ns / 1e6)

    def _outcomes(self, run: Path) -> tuple[int | None, int | None]:
        counts = self._counts[run]
        completed, failed, total = (counts.get(field) for field in ("completed", "failed", "requests"))
        if failed is None and total is not None:
            if completed is not None:
                failed = total - completed if total >= completed else None
            elif "error_rate" in counts or "success_rate" in counts:
                failed = total * counts.get("error_rate", 1 - counts.get("success_rate", 1))
        if completed is None and total is not None:
            completed = max(total - round(failed or 0), 0)
        return None if completed is None else round(completed), None if failed is None else round(failed)


PRINTED = Reader("a benchmark's printed result", _is_printed, _read_printed)
BY_METRIC = Reader("a table of metrics", lambda file: bool(_BY_METRIC.search(file.head[:4000])), _read_by_metric)
