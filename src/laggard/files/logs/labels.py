"""Reads a logged request's counts and labels."""

import re
from collections import Counter
from collections.abc import Callable
from functools import lru_cache, partial

from laggard.files.label import label
from laggard.files.logs.outcomes import http_status
from laggard.files.tables.numbers import Numbers, ToFloat
from laggard.files.tables.table import FileColumn, is_missing
from laggard.records.rows import MAX_LABEL_CHARS, RUN, Request

COUNTS = ("prompt_tokens", "output_tokens", "cached_tokens", "max_tokens", "request_bytes", "attempts", "retries")
MAX_COUNT = 2**31
_TRACE_ID = re.compile(r"(?:\w\w-)?([0-9a-f]{32})(?:-\w{16}-\w\w)?")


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
}


class Labeller:
    """A count that cannot be read is left unmeasured, since the row's latency is still good."""

    def __init__(self, columns: dict[str, FileColumn], numbers: Numbers) -> None:
        self.unread = Counter[str]()
        self._texts = [
            (field, column.position, lru_cache(maxsize=1024)(_TEXTS[field]))
            for field, column in columns.items()
            if field in _TEXTS
        ]
        self._counts = [
            (field, column.position, lru_cache(maxsize=8192)(partial(_count, numbers.reader(column, whole=True))))
            for field, column in columns.items()
            if field in COUNTS
        ]
        self._status, self._run = columns.get("http_status", columns.get("status")), columns.get("run")

    def fill(self, request: Request, cells: list[str]) -> None:
        for field, at, read in self._texts:
            setattr(request, field, read(cells[at][: 2 * MAX_LABEL_CHARS]))
        for field, at, read_count in self._counts:
            if (count := read_count(cells[at][:40])) is None:
                self.unread[field] += not is_missing(cells[at])
            elif field == "retries":
                request.attempts = count + 1
            else:
                setattr(request, field, count)
        if self._status:
            request.http_status = http_status(cells[self._status.position][:80])
        if self._run and (run := label(cells[self._run.position])):
            request.labels[RUN] = run


def _count(to_float: ToFloat, cell: str) -> int | None:
    try:
        number = to_float(cell)
    except ValueError:
        return None
    return int(number) if 0 <= number < MAX_COUNT and number.is_integer() else None
