"""Diagnoses the requests of a recording, with only one window of its evidence in memory at a time."""

import random
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

from laggard.diagnosis import EngineHistory, diagnose
from laggard.diagnosis.blocks import diagnose_by_run
from laggard.diagnosis.causes.queueing import MAX_AGE
from laggard.diagnosis.survey import Survey, Surveyed
from laggard.files.file import Progress
from laggard.files.recording.index import FOR_EVER, Index
from laggard.records.batches import FULL_EVERY_NS
from laggard.records.evidence import CONTEXT_NS, MAX_LOOK_BACK_NS
from laggard.records.groups import grouped
from laggard.records.hosts import MAX_SKEW_NS, spread_replicas
from laggard.records.latency import handed_over_ns
from laggard.records.rows import GpuSample, Process, Records, Request, Verdict
from laggard.records.summary import TimeRange
from laggard.records.times import MINUTE, PROCESS_SILENT

MIN_WINDOW_NS = 2 * CONTEXT_NS  # A shorter window would read more context than rows of its own.
# How many rows are taken to show what is usual.
REQUESTS, MIN_REQUESTS_EACH = 1000, 20  # In all, and at least for each model on each replica.
HOST_STRETCHES, HOST_ROWS_EACH = 32, 500  # In all, about twice as many as a window has at most.
GPU_ROWS = 4000
_JUDGED = ("requests", "running")
_DENSE = ("requests", "steps", "ranks", "host", "gpus")


class _Window(NamedTuple):
    ends: TimeRange  # Its requests ended in this.
    lives: TimeRange  # From the first one's start to the last one's end.


class RecordingWindows:
    """The windows depend on the recording alone, so every command gives a request the same verdict."""

    def __init__(self, index: Index, progress: Progress) -> None:
        self._index, self._progress = index, progress

    def diagnose(self, requests: list[Request]) -> Iterator[Verdict]:
        starts_ns = [window.ends.start_ns for window in self._windows]
        for place, own in grouped(requests, lambda request: bisect_right(starts_ns, request.end_ns) - 1).items():
            history = self._histories(place)  # First, since the survey reads windows too.
            yield from diagnose_by_run(self._evidence(self._windows[place]), own, history)

    @cached_property
    def _windows(self) -> list[_Window]:
        windows: list[_Window] = []
        while (start_ns := self._next_end_ns(windows[-1].ends.end_ns if windows else 0)) is not None:
            end_ns = max(self._index.block_end_ns(_DENSE, start_ns), start_ns + MIN_WINDOW_NS)
            # Long requests reach far back. A longer window then keeps the same steps from being read again and again.
            reach_ns = start_ns - self._lives(TimeRange(start_ns, min(end_ns, FOR_EVER))).start_ns
            ends = TimeRange(start_ns, min(max(end_ns, start_ns + reach_ns // 2), FOR_EVER))
            windows.append(_Window(ends, self._lives(ends)))
        return windows

    def _next_end_ns(self, from_ns: int) -> int | None:
        found = (self._index.next_ns(name, from_ns) for name in _JUDGED)
        return min((t_ns for t_ns in found if t_ns is not None and t_ns < FOR_EVER), default=None)

    def _lives(self, ends: TimeRange) -> TimeRange:
        extents = [extent for name in _JUDGED if (extent := self._index.extent(name, ends))]
        start_ns = max(min(each.start_ns for each in extents), ends.start_ns - MAX_LOOK_BACK_NS)
        return TimeRange(start_ns, max(each.end_ns for each in extents))

    @cached_property
    def _histories(self) -> Callable[[int], EngineHistory | None]:
        """By a window's place."""
        if len(self._windows) == 1:
            return lambda _place: None
        survey, cached_before = Survey(), []
        for number, window in enumerate(self._windows, start=1):
            self._progress(f"learning what is usual: {number:,} of {len(self._windows):,} parts")
            cached_before.append(dict(survey.cached))
            self._survey(window, survey)
        return lambda place: Surveyed(survey, cached_before[place])

    def _survey(self, window: _Window, survey: Survey) -> None:
        evidence = self._evidence(window)
        ended = (each for each in (*evidence.requests, *evidence.legs) if window.ends.holds(each.end_ns))
        one_of_each_replica = {each.replica: each for each in ended}
        list(diagnose(evidence, one_of_each_replica.values(), survey))

    def _evidence(self, window: _Window) -> Records:
        index, time = self._index, window.lives.widened(CONTEXT_NS, CONTEXT_NS)
        time = self._from_an_empty_queue(window, time)
        # A stalled step may have begun long before, and steps can be followed only from one that lists its members.
        running_steps = index.overlapping("steps", TimeRange(time.start_ns, time.start_ns + 1))
        start_ns = min([time.start_ns, *(step.start_ns for step in running_steps)])
        time = TimeRange(max(start_ns, time.start_ns - MAX_LOOK_BACK_NS), time.end_ns).widened(FULL_EVERY_NS, 0)
        skew_ns = MAX_SKEW_NS if spread_replicas(self._processes) else 0
        on_any_clock = time.widened(skew_ns, skew_ns)
        evidence = Records(
            requests=index.overlapping("requests", time),
            running=index.overlapping("running", time),
            legs=index.overlapping("legs", time),
            steps=index.rows("steps", time),
            ranks=index.rows("ranks", on_any_clock),
            pauses=index.overlapping("pauses", on_any_clock),
            waits=index.overlapping("waits", time),
            host=index.rows("host", on_any_clock),
            gpus=index.rows("gpus", on_any_clock),
            gauges=index.rows("gauges", time),
            processes=self._described(time),
        )
        usual, replicas = self._usual_rows, {request.replica for request in evidence.requests}
        known = {(each.end_ns, each.id) for each in evidence.requests}
        evidence.requests += [r for r in usual.requests if r.replica in replicas and (r.end_ns, r.id) not in known]
        evidence.requests.sort(key=attrgetter("end_ns", "id"))
        evidence.host = _around(evidence.host, on_any_clock, usual.host)
        evidence.gpus = _around(evidence.gpus, on_any_clock, usual.gpus)
        return evidence

    def _from_an_empty_queue(self, window: _Window, time: TimeRange) -> TimeRange:
        """A wait may be the backlog of an upset some waits earlier, if the queue has not been empty since."""
        earliest_ns, replicas = time.start_ns, set()
        ended = self._index.rows("requests", window.ends, context=False)
        for request in (*ended, *self._index.rows("legs", window.lives)):
            if (came_ns := handed_over_ns(request)) and request.first_scheduled_ns:
                from_ns = came_ns - MAX_AGE * (request.first_scheduled_ns - came_ns)
                if from_ns < time.start_ns:
                    earliest_ns = min(earliest_ns, from_ns)
                    replicas.add(request.replica)
        earliest_ns = max(earliest_ns, window.ends.start_ns - MAX_LOOK_BACK_NS, 0)
        start_ns, until_ns = time.start_ns, window.lives.start_ns
        while replicas and until_ns > earliest_ns:
            earlier = TimeRange(until_ns, until_ns).widened(CONTEXT_NS, 0)
            if emptied := replicas & {step.replica for step in self._index.rows("steps", earlier) if step.waiting == 0}:
                start_ns, replicas = min(start_ns, earlier.start_ns), replicas - emptied
            until_ns = earlier.start_ns
        return time._replace(start_ns=start_ns)

    def _described(self, time: TimeRange) -> list[Process]:
        """A recording may describe its engine only once. What was said at the time comes last, and so outranks that."""
        at_the_time = self._index.rows("processes", time.widened(PROCESS_SILENT, PROCESS_SILENT))
        known = {(each.replica, each.process) for each in at_the_time}
        return [each for each in self._processes if (each.replica, each.process) not in known] + at_the_time

    @cached_property
    def _processes(self) -> list[Process]:
        return self._index.latest_processes()

    @cached_property
    def _usual_rows(self) -> Records:
        """Rows from all over the recording, which show each window what is usual.

        Without them, a busy neighbour or a model that leaves its GPU for longer than a window would look normal.
        """
        requests = _drawn_requests(self._index)
        host = self._index.evenly("host", HOST_STRETCHES, HOST_ROWS_EACH)
        return Records(requests=requests, host=host, gpus=_gpus_during(self._index, requests))


def _around(rows: list[Any], time: TimeRange, others: list[Any]) -> list[Any]:
    """`rows`, which are all those of `time`, with the others before and after them."""
    first, stop = (bisect_left(others, t_ns, key=attrgetter("t_ns")) for t_ns in time)
    return others[:first] + rows + others[stop:]


def _drawn_requests(index: Index) -> list[Request]:
    """Each request draws a lot, and the lowest lots of each model on each replica stay. They come lowest lot first."""
    lots, kept = random.Random(0), dict[tuple[str, str], list[tuple[float, Request]]]()
    for block in index.blocks(["requests"], context=True):
        for request in block.requests:
            kept.setdefault((request.replica, request.model), []).append((lots.random(), request))
        for drawn in kept.values():
            drawn.sort(key=lambda pair: pair[0])
            del drawn[max(MIN_REQUESTS_EACH, REQUESTS // len(kept)) :]
    return [request for _, request in sorted((pair for drawn in kept.values() for pair in drawn), key=lambda p: p[0])]


def _gpus_during(index: Index, requests: list[Request]) -> list[GpuSample]:
    """The GPU readings during one request after another, until there are GPU_ROWS."""
    rows: dict[tuple[int, str], GpuSample] = {}
    for request in requests:
        time = TimeRange(request.start_ns, min(request.end_ns, request.start_ns + MINUTE))
        rows |= {(row.t_ns, row.uuid): row for row in index.rows("gpus", time)}
        if len(rows) >= GPU_ROWS:
            break
    return [rows[key] for key in sorted(rows)]
