"""Tells what a log's rows are: requests, several requests each, or something else that has a duration too."""

import re
from itertools import pairwise, starmap
from operator import ne

from laggard.files import summaries
from laggard.files.refusals import SEND_SPANS
from laggard.files.runs import MAX_RUNS
from laggard.files.tables.columns import flag_for, flagged, recognised, tool_unit
from laggard.files.tables.fields import REQUEST_NAMES, SIGNS, stem
from laggard.files.tables.json_table import JsonTable
from laggard.files.tables.nested import MAX_PARTS
from laggard.files.tables.numbers import readable, with_point
from laggard.files.tables.reshaped import Reshaped
from laggard.files.tables.statistics import parsed, sums_up_requests
from laggard.files.tables.table import FileColumn, FileTable, label
from laggard.files.tables.tools import LOG_TOOLS, UNKNOWN, Tool, tool_of

Columns = dict[str, list[FileColumn]]

_LEAST_NS = 10**6
_FRACTION = re.compile(r"\d+[.,](?!0+$|\d{3}$)\d+")
_OF_ONE_REQUEST = re.compile(r"latency|e2e|re(quest|sponse)", re.IGNORECASE)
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
    longest = max(readable(with_point, (cell for column in timed for _, cell in table.values(column))), default=0)
    return table.tool._replace(unit="") if 0 < longest < _LEAST_NS else table.tool


def check_rows_are_requests(table: FileTable) -> None:
    """A flag that names a plain latency says that they are."""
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
    tokens = [cell for column in fields.get("output_tokens", [])[:1] for _, cell in table.values(column)]
    if 2 * sum(map(bool, map(_FRACTION.fullmatch, tokens))) > len(tokens) and len(tokens) <= MAX_RUNS:
        raise table.refusal(f"its token counts have fractions, so its rows are averages; {UNKNOWN.detail}")
    if table.tool is not UNKNOWN:
        return
    if _has_signs_of_runs(table, signs, fields):
        raise summaries.of_table(table)
    ids = {cell for column in (*signs.get("span", ()), *fields.get("id", ())) for _, cell in table.values(column)}
    if any(cell in ids for column in signs.get("parent", ()) for _, cell in table.values(column)):
        raise table.refusal(f"its rows are spans within other spans, and not requests; {SEND_SPANS}")
    if {"metric", "value"} <= signs.keys() and not fields.keys() & {"e2e", "ttft"}:
        raise table.refusal(f"each of its rows is one value of a metric, and not a request; {UNKNOWN.detail}")


def _has_signs_of_runs(table: FileTable, signs: Columns, fields: Columns) -> bool:
    """Without any statistic. The requests of a run share its settings and its throughput, so those change seldom."""

    def cells_of(sign: str) -> list[str]:
        return [cell for column in signs.get(sign, [])[:1] for _, cell in table.values(column)]

    def changes_each_row(cells: list[str]) -> bool:
        return bool(cells) and sum(starmap(ne, pairwise(cells))) >= 0.8 * (len(cells) - 1)

    if "id" in fields or len(table.sample) > 2 * MAX_RUNS:
        return False
    sizes, is_dated = readable(with_point, cells_of("run_size")), bool(fields.keys() & {"start", "end"})
    is_vague = not any(_OF_ONE_REQUEST.search(each.name) for each in fields.get("e2e", ())) and "ttft" not in fields
    return (
        changes_each_row(cells_of("request_throughput"))
        or (changes_each_row(cells_of("swept")) and len(table.sample) > 1 and not is_dated)
        or (bool(sizes) and (max(sizes) >= 2 * len(table.sample) or (is_vague and not is_dated)))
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
