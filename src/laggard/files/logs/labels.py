"""Reads everything about logged requests except their times: how they ended, their counts and their labels."""

import re
from collections import Counter
from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.files.logs.faults import Faults
from laggard.files.tables.batches import UNREAD, Batch, Cells, Coded
from laggard.files.tables.numbers import Numbers, ToFloat, bulk_reader
from laggard.files.tables.table import FileColumn, FileTable, is_missing, label
from laggard.records.cleaning import clean_field
from laggard.records.outcomes import CLIENT_CLOSED
from laggard.records.rows import MAX_LABEL_CHARS, RUN, Outcome

COUNTS = ("prompt_tokens", "output_tokens", "cached_tokens", "max_tokens", "request_bytes", "attempts", "retries")
MAX_COUNT = 2**31
_RANKED: list[Outcome] = ["completed", "failed", "cancelled"]  # If columns disagree, the later one here wins.
_TRACE_ID = re.compile(r"(?:\w\w-)?([0-9a-f]{32})(?:-\w{16}-\w\w)?")
_TRUE = frozenset({"true", "t", "yes", "y", "1", "1.0", "1,0", "wahr", "vrai", "verdadero", "vero", "waar"})
_FALSE = frozenset({"false", "f", "no", "n", "0", "0.0", "0,0", "falsch", "faux", "falso", "onwaar"})
_COMPLETED = re.compile(r"(ok|succe\w+|completed?|done|finished(_\w+)?|pass(ed)?|stop|length)\.?")
_FAILED = re.compile(r"err|fail|time[d_ -]*out|exception|reject|refused|limit|throttl|unavailable|exceeded")
# `dc` is Envoy's flag for a client that left.
_CANCELLED = re.compile(r"cancel|(finished_)?abort|client[_ -]?(clos|disconn|abort|cancel)|disconnect|dc$")
_HTTP = re.compile(r"(?:http[ _]?)?([1-5]\d\d)(?:[.,]0+)?(?: .*)?")


def is_true(cell: str) -> bool:
    return cell.strip().lower() in _TRUE


@lru_cache(maxsize=1024)
def http_status(cell: str) -> int | None:
    match = _HTTP.fullmatch(cell.strip().lower())
    return int(match[1]) if match else None


def _by_status(text: str) -> Outcome | None:
    if status := http_status(text):
        return "cancelled" if status == CLIENT_CLOSED else "failed" if status >= 400 else "completed"
    if _CANCELLED.match(text):
        return "cancelled"
    if _COMPLETED.fullmatch(text) or text == "true":
        return "completed"
    return "failed" if _FAILED.search(text) or text == "false" else None


def _by_success(text: str) -> Outcome | None:
    return "completed" if text in _TRUE else "failed" if text in _FALSE else _by_status(text)


def _by_error(text: str) -> Outcome:
    if text in _FALSE or text in ("[]", "{}"):
        return "completed"
    return "failed" if text in _TRUE else _by_status(text) or "failed"


def _by_finish_reason(text: str) -> Outcome:
    return "cancelled" if _CANCELLED.match(text) else "failed" if text == "error" else "completed"


_JUDGES: dict[str, Callable[[str], Outcome | None]] = {
    "http_status": _by_status,
    "status": _by_status,
    "success": _by_success,
    "error": _by_error,
    "cancelled": lambda text: "cancelled" if text in _TRUE else "completed",
    "finish_reason": _by_finish_reason,
}


def outcome_reader(table: FileTable, columns: dict[str, FileColumn]) -> Callable[[Batch, Faults], Coded]:
    judges = {field: _judge(table, field, column) for field, column in columns.items() if field in _JUDGES}

    def read(batch: Batch, faults: Faults) -> Coded:
        codes = np.zeros(batch.lines.size, int)
        for field, judge in judges.items():
            said = batch.cells(columns[field].position).cut(80).coded().mapped(judge)
            faults.add(said.where(lambda each: not each), f"its {field} is neither a known success nor a known failure")
            codes = np.maximum(codes, said.mapped(lambda each: _RANKED.index(each) if each else 0).array(int))
        return Coded(codes, _RANKED)

    return read


def _judge(table: FileTable, field: str, column: FileColumn) -> Callable[[str], Outcome | None]:
    by_text = _JUDGES[field]
    values = [(line, cell[:80].lower()) for line, cell in table.values(column)]
    verdicts = {by_text(cell) for _, cell in values}
    has_codes = any(http_status(cell) for _, cell in values) or field == "http_status"
    if None in verdicts and "completed" not in verdicts and not has_codes:
        line, cell = next(value for value in values if by_text(value[1]) is None)
        name = column.name[:60]
        raise table.refusal(
            f"{cell[:20]!r} in {column} may be a success or a failure; give --column success={name} if 1 is good, "
            f"--column error={name} if 0 is, or --column {field}=none",
            line,
        )

    @lru_cache(maxsize=1024)
    def judge(cell: str) -> Outcome | None:
        text = cell.strip().lower()
        if is_missing(text):
            return "completed"
        if verdict := by_text(text):
            return verdict
        if has_codes and text in ("0", "000", "-1", "0.0", "-1.0"):  # No response came.
            return "failed"
        return None

    return judge


def _route(cell: str) -> str:
    """The path alone: a query or a URL's user part may hold a key, and other text may be a prompt."""
    words = label(cell).split()
    target = words[1] if len(words) in (2, 3) and words[0].isupper() else words[0] if len(words) == 1 else ""
    return re.sub(r"^\w+://[^/]*|[?#].*", "", target)


def _trace_id(cell: str) -> str:
    match = _TRACE_ID.fullmatch(cell.strip().lower())
    return match[1] if match else ""


def _finish_reason(cell: str) -> str:
    return text if (text := label(cell).lower()).isidentifier() else ""


_TEXTS: dict[str, Callable[[str], str]] = {
    **dict.fromkeys(("model", "tenant", "replica"), label),
    "route": _route,
    "trace_id": _trace_id,
    "finish_reason": _finish_reason,
    RUN: label,
}


class Labeller:
    """A count that cannot be read is left unmeasured, since the row's latency is still good."""

    def __init__(self, columns: dict[str, FileColumn], numbers: Numbers) -> None:
        self.unread = Counter[str]()
        self._columns, self._status = columns, columns.get("http_status", columns.get("status"))
        self._floats = {field: numbers.reader(columns[field], whole=True) for field in COUNTS if field in columns}

    def labels(self, batch: Batch, kept: Array) -> dict[str, Callable[[Array], Coded]]:
        """Each reads those of the kept rows that it is given. Most labels of a large log are never needed."""

        def later(column: FileColumn, most_chars: int, read: Callable[[str], object]) -> Callable[[Array], Coded]:
            cells = batch.cells(column.position).take(kept).cut(most_chars)
            return lambda rows: cells.take(rows).coded().mapped(read)

        found = {
            field: later(column, 2 * MAX_LABEL_CHARS, partial(_cleaned, field))
            for field, column in self._columns.items()
            if field in _TEXTS
        }
        return found | ({"http_status": later(self._status, 80, http_status)} if self._status else {})

    def counts(self, batch: Batch, kept: Array) -> dict[str, Array]:
        found = {field: self._count(field, batch.cells(self._columns[field].position), kept) for field in self._floats}
        if "retries" in found:
            attempts = found.pop("retries") + 1
            found["attempts"] = np.where(np.isnan(attempts), found.get("attempts", np.nan), attempts)
        return found

    def _count(self, field: str, cells: Cells, kept: Array) -> Array:
        plain = cells.in_bulk(bulk_reader(self._floats[field], 1, MAX_COUNT - 1, whole=True))[kept]
        counts, left = plain.astype(float), np.flatnonzero(plain == UNREAD)
        others = cells.take(kept[left]).coded()
        counts[left] = others.mapped(lambda cell: _count(self._floats[field], cell[:40])).array(float)
        self.unread[field] += int(np.sum(np.isnan(counts[left]) & ~others.where(is_missing)))
        return counts


def _cleaned(field: str, cell: str) -> str:
    return clean_field(field, _TEXTS[field](cell))


def _count(to_float: ToFloat, cell: str) -> int | None:
    try:
        number = to_float(cell)
    except ValueError:
        return None
    return int(number) if 0 <= number < MAX_COUNT and number.is_integer() else None
