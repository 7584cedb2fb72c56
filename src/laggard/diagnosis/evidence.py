"""What was seen of one replica, apart from its steps."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from laggard.diagnosis.arrays import Array, Curve, floats, last_of_each, middle, places_in
from laggard.diagnosis.columns import Columns, Of, Tables
from laggard.diagnosis.failures import Failures
from laggard.records.engines import WORKER, EngineSettings, rank_of
from laggard.records.rows import OF_PROCESSES, Records, Request, Wait
from laggard.records.verdicts import Culprit
from laggard.runtime.measuring import NULL

SEAM_NS = 1_000_000  # Rows of one wait may lie this far apart, as each is put on the wall clock by itself.
_OF_A_REPLICA = ("requests", "running", "steps", *OF_PROCESSES, "gauges", "processes")


def by_replica(tables: Tables, replicas: Collection[str]) -> dict[str, Tables]:
    split = {replica: Tables(gpus=tables.gpus) for replica in replicas}
    groups = {table: getattr(tables, table).grouped("replica") for table in _OF_A_REPLICA}
    for table, own in groups.items():
        for replica in own.keys() & split.keys():
            setattr(split[replica], table, own[replica])
    # Spans and a scrape may give one engine different names.
    if len(groups["gauges"]) == len(groups["requests"]) == 1:
        for rows in split.values():
            rows.gauges = tables.gauges
    return split


def first_sequence(request: Request) -> str:
    return request.sequences[0]


def _identities(requests: Columns[Request]) -> Array:
    return np.asarray(requests.keys("id") ^ requests.ints("start_ns"))


class Samples:
    """The readings of one process, GPU or scraped engine."""

    def __init__(self, rows: Columns[Any], origin_ns: int) -> None:
        self.rows, self.times = rows, (rows.ints("t_ns") - origin_ns).astype(float)
        self.lengths = np.diff(self.times)
        self._rises: dict[str, Array] = {}

    def column(self, name: str) -> Array:
        return self.rows.floats(name)

    def rises(self, counter: str) -> Array:
        """Between each sample and the next; 0 where the counter is unread or began again."""
        if counter not in self._rises:
            self._rises[counter] = np.fmax(np.diff(self.column(counter)), 0)
        return self._rises[counter]

    def at(self, names: Sequence[str], times: Array) -> list[Array]:
        """Of each field, the reading nearest each time, or NaN where the samples have stopped."""
        nearest = np.rint(np.interp(times, self.times, np.arange(self.times.size))).astype(int)
        is_near = np.abs(self.times[nearest] - times) <= self._reach
        return [np.where(is_near, self.column(name)[nearest], np.nan) for name in names]

    @cached_property
    def _reach(self) -> float:
        return 3 * float(middle(self.lengths)) if self.lengths.size else 0


class Evidence:
    def __init__(self, replica: str, records: Records | Tables, judged: Sequence[Request]) -> None:
        self.replica, self.records, self.judged = replica, Tables.of(records), Columns.of(judged)
        self.failures = Failures()  # The causes whose code raised on this evidence as a whole.
        self.origin_ns = int(self.judged.ints("start_ns").min())
        self.settings = EngineSettings.of(self.records.processes)
        # A finished row replaces the snapshots of it that were taken while it ran.
        rows = Columns.joined(self.records.running, self.records.requests, self.judged)
        latest = last_of_each(_identities(rows))
        self.requests = rows.take(latest[np.argsort(rows.ints("start_ns")[latest], kind="stable")])
        self._pauses: dict[str, dict[str, Curve]] = {}

    @cached_property
    def engine(self) -> str:
        """The engine's latest name in the processes, or else the requests, or else the scrapes."""
        tables: list[Columns[Any]] = [self.records.processes, self.requests, self.records.gauges]
        return next((str(name) for rows in tables for name in rows.objects("engine")[::-1] if name), "")

    def times(self, values: Iterable[int | None]) -> Array:
        return floats(None if t_ns is None else t_ns - self.origin_ns for t_ns in values)

    def times_of(self, rows: Columns[Any], *marks: Of) -> Array:
        """For each row, the first of these timestamps that it has, counted from the origin, or else NaN."""
        t_ns = rows.ints(marks[0])
        for mark in marks[1:]:
            t_ns = np.where(t_ns > 0, t_ns, rows.ints(mark))
        return np.where(t_ns == NULL, np.nan, t_ns - self.origin_ns)

    def last_attempts(self, requests: Columns[Request]) -> Array:
        """`last_attempt_ns` for many at once."""
        t_ns = np.clip(*map(requests.ints, ("attempt_ns", "start_ns", "end_ns")))
        return np.asarray(t_ns - self.origin_ns, float)

    def places_of(self, requests: Columns[Request]) -> Array:
        """The index of each of these in `self.requests`."""
        order = np.argsort(keys := _identities(self.requests))
        return np.asarray(order[places_in(keys[order], _identities(requests))])

    def pauses(self, kind: str) -> dict[str, Curve]:
        """By process."""
        if kind not in self._pauses:
            found = self.records.pauses.take(self.records.pauses.equal("kind", kind)).grouped("process")
            self._pauses[kind] = {
                process: Curve.of_intervals(self.times_of(own, "start_ns"), self.times_of(own, "end_ns"))
                for process, own in found.items()
            }
        return self._pauses[kind]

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

    def steps_begun(self, start_ns: int, end_ns: int) -> Array:
        """For each step that began between these times, how many requests were running."""
        first, stop = self.records.steps.ints("start_ns").searchsorted((start_ns, end_ns))
        return self.records.steps.floats("running")[first:stop]

    def request_of(self, sequence: str) -> Request:
        """Makes up a placeholder for a sequence whose request's row has not arrived."""
        return self._by_sequence.get(sequence) or Request(sequence, 0, 0, "running")

    @cached_property
    def _by_sequence(self) -> dict[str, Request]:
        owners = self.requests.objects(None)[self.requests.row_of_items("sequences")]
        return dict(zip(self.requests.items("sequences"), owners.tolist(), strict=True))

    @cached_property
    def host(self) -> list[tuple[str, Samples]]:
        """Each process's name and samples, workers first. Each pid is a series of its own."""
        by_name = sorted(self.records.host.grouped("process").items(), key=lambda pair: not pair[0].startswith(WORKER))
        series = ((name, rows) for name, own in by_name for rows in own.grouped("pid").values())
        return [(name, Samples(rows, self.origin_ns)) for name, rows in series if len(rows) > 1]

    @cached_property
    def gpus(self) -> dict[str, Samples]:
        """Those that this replica's ranks run on, by UUID."""
        if not self.records.gpus:
            return {}
        read = self.records.gpus.grouped("uuid")
        used = (uuid for uuid in read if uuid and self.records.ranks.equal("gpu", uuid).any())
        return {uuid: Samples(read[uuid], self.origin_ns) for uuid in used}

    def gpu_memory(self, requests: Columns[Request], times: Array) -> Array:
        """For each request, the most bytes in use on any of its GPUs at their next or last reading; 0 if unread."""
        most, uuids, owner = np.zeros(len(requests)), requests.items("gpus"), requests.row_of_items("gpus")
        for uuid, gpu in self.gpus.items():
            own = owner[uuids.equal(None, uuid)]
            most[own] = np.fmax(most[own], gpu.column("memory_used_bytes")[gpu.times[:-1].searchsorted(times[own])])
        return most


def process_culprit(process: str) -> Culprit:
    rank = rank_of(process)
    return {"process": process} if rank is None else {"process": process, "rank": rank}
