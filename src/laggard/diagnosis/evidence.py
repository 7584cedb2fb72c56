"""What was seen of one replica, apart from its steps."""

from bisect import bisect_left
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cached_property
from operator import attrgetter

import numpy as np

from laggard.diagnosis.arrays import Array, Curve, floats
from laggard.diagnosis.failures import Failures
from laggard.records.engines import WORKER, EngineSettings, rank_of
from laggard.records.groups import grouped
from laggard.records.rows import OF_PROCESSES, Gauge, GpuSample, HostSample, Process, Records, Request, Step, Wait
from laggard.records.verdicts import Culprit

SEAM_NS = 1_000_000  # The rows of one wait are converted to the wall clock one by one.
_OF_A_REPLICA = ("requests", "running", "steps", *OF_PROCESSES, "gauges", "processes")


def by_replica(records: Records, replicas: Collection[str]) -> dict[str, Records]:
    split = {replica: Records(gpus=records.gpus) for replica in replicas}
    for table in _OF_A_REPLICA:
        for row in getattr(records, table):
            if row.replica in split:
                getattr(split[row.replica], table).append(row)
    # Spans and a scrape may give one engine different names.
    if len({row.replica for row in records.gauges}) == len({row.replica for row in records.requests}) == 1:
        for rows in split.values():
            rows.gauges = records.gauges
    return split


class Samples:
    """The readings of one process, GPU or scraped engine, as columns."""

    def __init__(self, rows: list[HostSample] | list[GpuSample] | list[Gauge], origin_ns: int) -> None:
        self.rows, self.times = rows, floats(row.t_ns - origin_ns for row in rows)
        self._reach = 3 * np.median(np.diff(self.times)) if self.times.size > 1 else 0
        self._positions = np.arange(self.times.size, dtype=float)
        self._columns: dict[str, Array] = {}
        self._rises: dict[str, Array] = {}

    def column(self, name: str) -> Array:
        if name not in self._columns:
            self._columns[name] = floats(getattr(row, name) for row in self.rows)
        return self._columns[name]

    def rises(self, counter: str) -> Array:
        """Between each sample and the next; 0 where the counter is unread or began again."""
        if counter not in self._rises:
            self._rises[counter] = np.clip(np.nan_to_num(np.diff(self.column(counter))), 0, None)
        return self._rises[counter]

    def at(self, name: str, times: Array) -> Array:
        """The reading nearest each time, or NaN where the samples have stopped."""
        nearest = np.rint(np.interp(times, self.times, self._positions)).astype(int)
        return np.where(np.abs(self.times[nearest] - times) <= self._reach, self.column(name)[nearest], np.nan)


class Evidence:
    def __init__(self, replica: str, records: Records, judged: list[Request]) -> None:
        self.replica, self.records = replica, records
        self.failures = Failures()  # Of the causes, on this evidence as a whole.
        self.origin_ns = min(request.start_ns for request in judged)
        self.settings = EngineSettings.of(records.processes)
        # A finished row replaces the snapshots of it that were taken while it ran.
        latest = {(each.id, each.start_ns): each for each in (*records.running, *records.requests, *judged)}
        self.requests = sorted(latest.values(), key=lambda request: request.start_ns)

    @cached_property
    def engine(self) -> str:
        """The latest name for it, from the rows that know best."""
        rows: list[Gauge | Request | Process] = [*self.records.gauges, *self.requests, *self.records.processes]
        return next((row.engine for row in reversed(rows) if row.engine), "")

    def times(self, values: Iterable[int | None]) -> Array:
        return floats(None if t_ns is None else t_ns - self.origin_ns for t_ns in values)

    def pauses(self, kind: str) -> dict[str, Curve]:
        """By process."""
        found = grouped((each for each in self.records.pauses if each.kind == kind), lambda pause: pause.process)
        return {
            process: Curve.of_intervals(self.times(p.start_ns for p in own), self.times(p.end_ns for p in own))
            for process, own in found.items()
        }

    @cached_property
    def waits(self) -> dict[str, list[Wait]]:
        """By sequence, with the rows of a long wait joined."""
        found: dict[str, list[Wait]] = {}
        last_alike: dict[tuple[str, str, str], int] = {}
        for wait in sorted(self.records.waits, key=lambda wait: wait.start_ns):
            own = found.setdefault(wait.sequence, [])
            place = last_alike.get(key := (wait.sequence, wait.kind, wait.subject))
            if place is not None and wait.start_ns - own[place].end_ns < SEAM_NS:
                own[place] = replace(own[place], end_ns=max(own[place].end_ns, wait.end_ns))
            else:
                last_alike[key] = len(own)
                own.append(wait)
        return found

    def steps_begun(self, start_ns: int, end_ns: int) -> list[Step]:
        steps, began = self.records.steps, attrgetter("start_ns")
        return steps[bisect_left(steps, start_ns, key=began) : bisect_left(steps, end_ns, key=began)]

    def request_of(self, sequence: str) -> Request:
        """One whose row has not arrived stands for itself."""
        return self._by_sequence.get(sequence) or Request(sequence, 0, 0, "running")

    @cached_property
    def _by_sequence(self) -> dict[str, Request]:
        return {name: request for request in self.requests for name in request.sequences}

    @cached_property
    def host(self) -> list[tuple[str, Samples]]:
        """Each process's name and samples, workers first. Each pid is a series of its own."""
        found = grouped(self.records.host, lambda sample: (sample.process, sample.pid))
        ordered = sorted(found.values(), key=lambda rows: not rows[0].process.startswith(WORKER))
        return [(rows[0].process, Samples(rows, self.origin_ns)) for rows in ordered if len(rows) > 1]

    @cached_property
    def gpus(self) -> dict[str, Samples]:
        """Those that this replica's ranks run on, by UUID."""
        found: dict[str, list[GpuSample]] = {rank.gpu: [] for rank in self.records.ranks if rank.gpu}
        for sample in self.records.gpus:
            if sample.uuid in found:
                found[sample.uuid].append(sample)
        return {uuid: Samples(rows, self.origin_ns) for uuid, rows in found.items() if rows}

    def gpu_memory(self, uuids: list[str], t: float) -> int | None:
        """The most in use on any of them, at its next reading or else its last."""
        readings = filter(None, map(self._memory.get, uuids))
        return max([used[bisect_left(times, t)] for times, used in readings], default=0) or None

    @cached_property
    def _memory(self) -> dict[str, tuple[list[float], list[int]]]:
        return {
            uuid: (gpu.times[:-1].tolist(), [getattr(row, "memory_used_bytes", None) or 0 for row in gpu.rows])
            for uuid, gpu in self.gpus.items()
        }


def process_culprit(process: str) -> Culprit:
    rank = rank_of(process)
    return {"process": process} if rank is None else {"process": process, "rank": rank}
