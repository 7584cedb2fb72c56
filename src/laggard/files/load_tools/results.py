"""Turns what a load tool measured into rows, with one meaning for each figure."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from itertools import accumulate
from typing import Annotated, Any, TypeVar

import msgspec

from laggard.files.file import File, Row
from laggard.files.tables.numbers import MAX_DURATION_NS
from laggard.records.latency import note_chunks
from laggard.records.rows import UNTIMED, Request, Trace
from laggard.runtime.codec import BadRow

_LATEST_S = 7 * 10**9  # The year 2191.
_REMEMBERED_IDS = 100_000
_SLACK_NS = 5_000_000  # Tools read the clock anew for each figure.
_STATUS_BY_PHRASE = {status.phrase: status.value for status in HTTPStatus if status >= 400}
_PHRASE = re.compile(f"({'|'.join(map(re.escape, _STATUS_BY_PHRASE))})(?:$|:)")  # aiohttp's `reason`.
_STATUS = re.compile(r"(?:Client|Server) error \\?'([45][0-9][0-9]) ")  # httpx.
_EXCEPTION = re.compile(r"^(?:\w{1,40}\.){0,8}([A-Z][A-Za-z]{0,50}(?:Error|Exception|Timeout))\b", re.MULTILINE)
_NO_OUTPUT = "Never received a valid chunk"  # vLLM's words for a stream that ended empty.

Shape = TypeVar("Shape")
Seconds = Annotated[float, msgspec.Meta(ge=0, le=MAX_DURATION_NS // 10**9)]
ClockSeconds = Annotated[float, msgspec.Meta(ge=0, le=_LATEST_S)]
EpochSeconds = Annotated[float, msgspec.Meta(ge=10**9, le=_LATEST_S)]
_EPOCH_NS = msgspec.Meta(ge=10**18, le=_LATEST_S * 10**9)
EpochNs = Annotated[int, _EPOCH_NS] | Annotated[float, _EPOCH_NS]  # A float after a pass through JavaScript.
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


def header_names(file: File) -> list[str]:
    """The cells of a table's first row, in lower case. Tools write their summaries as tables too."""
    row = file.head.lstrip().partition("\n")[0]
    return [] if row.startswith(("{", "[")) else [cell.strip('" ') for cell in re.split("[,;\t]", row.lower())]


def shaped(value: Any, shape: type[Shape]) -> Shape:
    """Checks types and ranges. Numbers may be quoted."""
    try:
        return msgspec.convert(value, shape, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        if missing := re.search(r"missing required field (`\w+`)", str(error)):
            raise BadRow(f"no {missing[1]}") from None
        field = re.search(r"`\$\.([\w.]+)", str(error))
        raise BadRow(f"`{field[1]}` is out of range or of the wrong type" if field else "not a record") from None


def ns(seconds: float) -> int:
    return round(seconds * 1e9)


def measured_ns(seconds: float | None) -> int | None:
    """Tools write 0 for a time that they did not measure."""
    return ns(seconds) if seconds else None


@dataclass(slots=True)
class Timing:
    """One request's durations. None was not measured."""

    e2e_ns: int | None
    ttft_ns: int | None = None
    gaps_ns: Sequence[int] = ()

    def __post_init__(self) -> None:
        if min(self.e2e_ns or 0, self.ttft_ns or 0, *self.gaps_ns) < 0:
            raise BadRow("its times run backwards")
        if self.length_ns > MAX_DURATION_NS:
            raise BadRow("it lasts over a day")
        if self.e2e_ns is not None and self.length_ns > self.e2e_ns + _SLACK_NS:
            raise BadRow("its output comes after its end")

    @property
    def length_ns(self) -> int:
        return max(self.e2e_ns or 0, (self.ttft_ns or 0) + sum(self.gaps_ns))


class Results:
    """Gives the requests of one file their ids, ends and traces."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._ids: set[str] = set()  # The latest.
        self.count = 0

    def rows(self, request: Request, timing: Timing) -> Iterator[Row]:
        """Without a clock, `request.start_ns` is the moment near which to put it."""
        number, self.count = self.count, self.count + 1
        if len(self._ids) >= _REMEMBERED_IDS:
            self._ids.clear()
        if not request.id or request.id in self._ids:
            request.id = f"{self._file.content_hash}-{number}"
        self._ids.add(request.id)
        request.observer, request.sources = "client", ["client"]
        if request.clock == "none":
            request.start_ns = max(request.start_ns + number * 1000 - timing.length_ns, number * 1000)
        request.end_ns = request.start_ns + timing.length_ns
        if timing.e2e_ns is None and request.outcome == "completed":
            request.finish_reason = UNTIMED
        chunk_ns = []
        if timing.ttft_ns is not None:
            chunk_ns = list(accumulate(timing.gaps_ns, initial=request.start_ns + timing.ttft_ns))
        note_chunks(request, chunk_ns)
        yield request
        if len(chunk_ns) > 1:
            yield Trace(request.id, request.end_ns, request.replica, chunk_ns=chunk_ns)


def note_failure(request: Request, text: str, code: float | None = None) -> None:
    """`code` is the tool's own, which may be an HTTP status."""
    request.outcome = "failed"
    if code is not None and 400 <= code <= 599:
        request.http_status = int(code)
    elif phrase := _PHRASE.match(text):
        request.http_status = _STATUS_BY_PHRASE[phrase[1]]
    elif status := _STATUS.search(text):
        request.http_status = int(status[1])
    if raised := _EXCEPTION.findall(text):
        request.finish_reason = raised[-1]  # A traceback ends with the one that was caught.
    elif text.startswith(_NO_OUTPUT):
        request.finish_reason = "no output"
    else:
        request.finish_reason = f"error {code:g}" if code and request.http_status is None else "error"
