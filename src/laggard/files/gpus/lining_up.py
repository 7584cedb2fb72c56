"""Lines a GPU log up with the requests, by time."""

from collections.abc import Iterator

from laggard.diagnosis.columns import Columns
from laggard.files.file import File, Reader
from laggard.records.rows import GpuSample, Request
from laggard.records.summary import TimeRange
from laggard.runtime.units import time_span

_UNDATED = "{} no dates, so it could not be lined up: all of it is summarised."
_BY_LINE_NS = 100_000  # A reading without a time is put where the file was saved, plus a nanosecond a line.


class RequestRange:
    """From the first request's start to the last one's end."""

    def __init__(self) -> None:
        self.time: TimeRange | None = None
        self.dated = True

    def widen(self, requests: Columns[Request]) -> None:
        if requests:
            own = TimeRange(int(requests.ints("start_ns").min()), int(requests.ints("end_ns").max()) + 1)
            before = self.time or own
            self.time = TimeRange(min(own.start_ns, before.start_ns), max(own.end_ns, before.end_ns))
            self.dated &= requests.tally("clock").keys() == {"epoch"}

    def holds(self, t_ns: int) -> bool:
        return self.dated and self.time is not None and self.time.holds(t_ns)


def lined_up(file: File, reader: Reader, requests: RequestRange) -> Iterator[GpuSample]:
    """The readings taken during the requests, or else all of them."""
    if requests.time is None or not requests.dated:
        yield from _samples(file, reader)
        if requests.time:
            file.notes.append(_UNDATED.format("The requests have"))
        return
    first_ns, last_ns, inside = TimeRange().end_ns, 0, 0
    for sample in _samples(file, reader):
        first_ns, last_ns = min(first_ns, sample.t_ns), max(last_ns, sample.t_ns)
        if requests.holds(sample.t_ns):
            inside += 1
            yield sample
    if not inside:
        undated = 0 <= first_ns - file.saved_ns < _BY_LINE_NS
        file.notes.append(_UNDATED.format("It has") if undated else _apart(first_ns, last_ns, requests.time))
        yield from _samples(file.anew(), reader)
    elif inside < file.rows:
        file.notes.append(f"Only the {inside:,} readings taken during the requests are summarised.")


def _samples(file: File, reader: Reader) -> Iterator[GpuSample]:
    return (row for row in reader.sound_rows(file) if isinstance(row, GpuSample))


def _apart(first_ns: int, last_ns: int, requests: TimeRange) -> str:
    offset_s = (first_ns - requests.start_ns) / 1e9
    return (
        f"No reading falls within the requests, so all of it is summarised. It begins {_length(abs(offset_s))} "
        f"{'after' if offset_s > 0 else 'before'} them ({time_span(first_ns, last_ns)}); "
        "if that is a time zone, give --time-zone FILE=ZONE."
    )


def _length(seconds: float) -> str:
    hours, minutes = divmod(round(seconds / 60), 60)
    if hours >= 48:
        return f"{hours // 24:,} days"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min" if seconds >= 120 else f"{seconds:.0f} s"
