"""Tells what a log's rows are: requests, several requests each, or something else that has a duration too."""

import re
from itertools import pairwise, starmap
from operator import ne
from statistics import median

from laggard.files import summaries
from laggard.files.refusals import SEND_SPANS
from laggard.files.runs import MAX_RUNS
from laggard.files.tables.columns import flag_for, flagged, recognised, tool_unit
from laggard.files.tables.fields import NS_IN, REQUEST_NAMES, SIGNS, stem
from laggard.files.tables.json_table import JsonTable
from laggard.files.tables.nested import MAX_PARTS
from laggard.files.tables.numbers import number_reader, readable
from laggard.files.tables.reshaped import Reshaped
from laggard.files.tables.statistics import STATISTIC, parsed, sums_up_requests
from laggard.files.tables.table import FileColumn, FileTable, label
from laggard.files.tables.tools import LOG_TOOLS, UNKNOWN, Tool, tool_of
from laggard.runtime.units import duration

Columns = dict[str, list[FileColumn]]

_LEAST_NS = 10**6
_MAX_AVERAGES = 20  # Longer tables with fractions of tokens are logs that estimate them from words.
_MAX_RUN_SIZE = 10**7  # A `completed` that is larger, or has a fraction, is a time.
_FRACTION = re.compile(r"\d+[.,](?!0+$|\d{3}$)\d+")
_OF_ONE_REQUEST = re.compile(r"latency|e2e|re(quest|sponse)", re.IGNORECASE)
_RATE = re.compile("[qr]ps|rate", re.IGNORECASE)
_STAGE = re.compile(
    r"client|server|total|overall|prefill|decode|queue|retriev|generat|embed|rerank|search|llm|stt|asr|tts|upstream",
    re.IGNORECASE,
)


def tool_that_wrote(table: FileTable) -> Tool:
    """Scripts save Ollama's names with seconds or milliseconds too, and then its unit does not hold."""
    table.tool = tool_of(table.all_names(), LOG_TOOLS)
    if table.tool.unit != "ns" or table.tool.columns:
        return table.tool
    timed = (each for at, name in enumerate(table.names) if tool_unit(table, each := FileColumn(at, name)))
    longest = max(_numbers(table, list(timed)), default=0)
    return table.tool._replace(unit="") if 0 < longest < _LEAST_NS else table.tool


def check_rows_are_requests(table: FileTable) -> None:
    """Raises if they are something else, unless a --column flag names a plain latency."""
    given = flagged(table, REQUEST_NAMES)[0]
    if any(column and parsed(column.name).percentile is None for column in map(given.get, ("e2e", "ttft", "end"))):
        return
    if isinstance(table, Reshaped) and table.has_totals:
        return
    signs, fields = recognised(table, SIGNS), recognised(table, REQUEST_NAMES)
    nested = table.first_paths if isinstance(table, JsonTable) else []
    if sums_up_requests(nested) or sums_up_requests([(name,) for name in table.all_names()]):
        if "usercount" in map(stem, table.names) and "50%" in table.names:
            raise table.refusal("Locust's history, whose rows add up the requests so far; give its NAME_stats.csv")
        raise summaries.of_table(table)
    _check_rows_are_no_statistics(table, signs)
    tokens = _cells(table, fields.get("output_tokens", [])[:1])
    is_short = len(tokens) <= _MAX_AVERAGES and "id" not in fields
    if is_short and 2 * sum(map(bool, map(_FRACTION.fullmatch, tokens))) > len(tokens):
        raise table.refusal(f"its token counts have fractions, so its rows are averages; {UNKNOWN.detail}")
    if table.tool is not UNKNOWN:
        return
    if _has_signs_of_runs(table, signs, fields):
        raise summaries.of_table(table)
    if _is_histogram(table, signs, fields):
        raise table.refusal(f"it is a histogram, whose rows each count several requests; {UNKNOWN.detail}")
    # A request's parent is the turn before it, or the call that it retries.
    ids = [*signs.get("span", ()), *(each for each in fields.get("id", ()) if stem(each.name) in ("id", "uuid"))]
    if not set(_cells(table, ids)).isdisjoint(_cells(table, signs.get("parent", []))):
        raise table.refusal(f"its rows are spans within other spans, and not requests; {SEND_SPANS}")
    if {"metric", "value"} <= signs.keys() and not fields.keys() & {"e2e", "ttft"}:
        raise table.refusal(f"each of its rows is one value of a metric, and not a request; {UNKNOWN.detail}")
    _check_latency_is_whole(table, fields)


def check_rows_are_no_intervals(table: FileTable, columns: dict[str, FileColumn], interval_ns: int) -> None:
    """Evenly spaced rows may be a prober's requests, or each an average. A count or a rate beside them tells which."""
    latency = columns.get(field := "e2e" if "e2e" in columns else "ttft")
    if not interval_ns or not latency or latency.flagged or "id" in columns or table.tool is not UNKNOWN:
        return
    signs, apart = recognised(table, SIGNS), f"rows are {duration(interval_ns / 1e6)} apart"
    counts = [(each, 1.0) for sign in ("frequency", "run_size") for each in signs.get(sign, ())]
    rates = [
        *signs.get("request_throughput", ()),
        *(each for each in signs.get("swept", ()) if _RATE.search(each.name)),
    ]
    for column, scale in [*counts, *((each, interval_ns / 1e9) for each in rates)]:
        # A setting stays the same, and a running count only rises.
        values = _numbers(table, [column])
        if values not in (sorted(values), sorted(values, reverse=True)) and median(values) * scale >= 2:
            raise table.refusal(
                f"its {apart}, and {column} shows several requests to each, so they are averages, which hide the "
                f"tail; {UNKNOWN.detail}. If each row is one request, say so with {flag_for(field, latency)}"
            )
    if columns.keys() <= {"start", "end", "e2e", "ttft"}:
        table.file.notes.append(f"Its {apart}. If each is an average of many requests, the real tail is worse.")


def _cells(table: FileTable, columns: list[FileColumn]) -> list[str]:
    return [cell for column in columns for _, cell in table.values(column)]


def _numbers(table: FileTable, columns: list[FileColumn]) -> list[float]:
    cells = _cells(table, columns)
    return readable(number_reader(cells), cells)


def _check_rows_are_no_statistics(table: FileTable, signs: Columns) -> None:
    """As in pandas' `describe`, or in a table with a row for each percentile."""
    if len(table.sample) > 2 * MAX_RUNS or not table.names:
        return
    column = next((each for each in signs.get("statistic", ()) if not each.unit), FileColumn(0, ""))
    names = _cells(table, [column])
    if column.name and len(levels := _numbers(table, [column])) == len(names):
        names = [f"p{level * (100 if max(levels) <= 1 else 1):g}" for level in levels]
    is_all = len(names) == len(table.sample) and any(parsed(name).percentile for name in names)
    if is_all and all(map(STATISTIC.fullmatch, names)):
        if len(set(names)) == len(names):
            raise summaries.of_statistics(table, names)
        if column.name:
            raise table.refusal("its rows are the percentiles of several runs; give a table with a row for each run")


def _has_signs_of_runs(table: FileTable, signs: Columns, fields: Columns) -> bool:
    """Without any statistic. The requests of a run share its settings and its throughput, so those change seldom."""
    rows, is_dated = len(table.sample), bool(fields.keys() & {"start", "end"})
    is_vague = not any(_OF_ONE_REQUEST.search(each.name) for each in fields.get("e2e", ())) and "ttft" not in fields
    if rows > 2 * MAX_RUNS or any(stem(each.name) != "id" or not is_vague for each in fields.get("id", ())):
        return False
    counts = (_numbers(table, [column]) for column in signs.get("run_size", ()) if not column.unit)
    size = max((max(each) for each in counts if _are_sizes(each)), default=0)
    loads = (_numbers(table, [column]) for column in signs.get("swept", ()) if rows > 1 and not is_dated)
    return (
        _changes_each_row(_numbers(table, signs.get("request_throughput", [])[:1]))
        or any(_changes_each_row(each) and _is_sweep(each) for each in loads)
        or size >= 2 * rows
        or (size > 1 and is_vague and not is_dated and not 10 <= size <= rows)  # Those rows may be its requests.
    )


def _is_histogram(table: FileTable, signs: Columns, fields: Columns) -> bool:
    counts = _numbers(table, signs.get("frequency", [])[:1])
    edges = _numbers(table, (fields.get("e2e") or fields.get("ttft", []))[:1])
    is_in_order = len(edges) > 1 and all(a < b for a, b in pairwise(edges))
    return is_in_order and "id" not in fields and bool(set(counts) - {1}) and not _counts_up(counts)


def _changes_each_row(values: list[float]) -> bool:
    return bool(values) and sum(starmap(ne, pairwise(values))) >= 0.8 * (len(values) - 1)


def _counts_up(values: list[float]) -> bool:
    """Whether they number the rows."""
    return len(values) > 8 and len(set(values)) == len(values) == max(values) - min(values) + 1


def _are_sizes(values: list[float]) -> bool:
    return bool(values) and all(each % 1 == 0 and each < _MAX_RUN_SIZE for each in values) and not _counts_up(values)


def _is_sweep(loads: list[float]) -> bool:
    """A sweep climbs and starts over, or does so in reverse. The load that each request met goes up and down."""
    least = min(loads)
    climbs = (sum(b > a or b == least for a, b in pairwise(each)) for each in (loads, loads[::-1]))
    return max(climbs) >= 0.9 * (len(loads) - 1) and not _counts_up(sorted(set(loads)))


def _grows(times: list[float]) -> bool:
    """As the time since a run began does, even if its rows are written a little out of order."""
    half = len(times) // 2
    return times == sorted(times) or median(times[half:]) > 2 * median(times[:half])


def _check_latency_is_whole(table: FileTable, fields: Columns) -> None:
    """As in JMeter, a `latency` may end at the first byte, and a longer time beside it be the whole."""
    first, *others = fields.get("e2e") or [FileColumn(0, "")]
    if stem(first.name) != "latency" or "end" in fields or "ttft" in fields:
        return
    for other in (each for each in others if "." not in each.name and bool(each.unit) == bool(first.unit)):
        own, longer = ([n * NS_IN.get(each.unit, 1) for n in _numbers(table, [each])] for each in (first, other))
        # A run's own length repeats.
        if own and _changes_each_row(longer) and not _grows(longer) and median(longer) > 2 * median(own):
            raise table.refusal(
                f"{other} is far longer than {first}, which may end at the first byte; name the one that is a "
                f"request's whole latency with {flag_for('e2e', FileColumn(0, 'COLUMN'))}"
            )


def parts_of(table: FileTable) -> list[str]:
    """The objects that each hold a request of one record, as in `cold.latency` and `warm.latency`. Mostly none."""
    fields = recognised(table, REQUEST_NAMES)
    columns = [column for column in fields.get("e2e") or fields.get("ttft", []) if table.values(column)]
    if not columns or "." not in columns[0].name or flagged(table, REQUEST_NAMES)[0].keys() & {"e2e", "ttft"}:
        return []
    paths = [column.name.rpartition(".") for column in columns]
    parts = [part for part, _, key in paths if key == paths[0][2] and part.count(".") == paths[0][0].count(".")]
    if len(parts) > MAX_PARTS or (len(parts) > 1 and any(_STAGE.search(part) for part in parts)):
        named = " and ".join(map(str, columns[:MAX_PARTS]))
        raise table.refusal(
            f"{named} may each be a request's latency or a part of it; "
            f"name the one that is the whole with {flag_for('e2e', FileColumn(0, 'COLUMN'))}"
        )
    if len(parts) > 1:
        table.file.notes.append(f"Each record holds a request of each of these runs: {label(', '.join(parts))}.")
    return parts if len(parts) > 1 else []
