"""Cuts one slot's evidence out of the rows that a judge has."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import numpy as np

from laggard.diagnosis.arrays import last_of_each
from laggard.diagnosis.columns import Columns, Tables
from laggard.records.batches import FULL_EVERY_NS
from laggard.records.evidence import (
    GPU_HISTORY_NS,
    HISTORY_NS,
    HISTORY_REQUESTS,
    LATER_NS,
    LISTED_WITHIN_NS,
    UNLISTED_NS,
    described_range,
    evidence_range,
)
from laggard.records.rows import OF_PROCESSES, TABLES, UNTIMED, GpuSample, Process, Request
from laggard.records.summary import TimeRange

Rows = Callable[[str, str | None], Columns[Any]]  # By kind and owner, in time order. An owner of None is everybody.


class Windows:
    def __init__(
        self, rows: Rows, replica: str, processes: list[Process], gpus: list[str], margins_ns: tuple[int, int]
    ) -> None:
        """`margins_ns` say how far before and after the scheduler's clock the ranks' clocks may be."""
        self._rows, self._replica, self._processes, self._margins_ns = rows, replica, processes, margins_ns
        self._uuids, self._finished_by_owner = gpus, dict[str | None, Columns[Request]]()

    def requests(self, ends: TimeRange) -> Columns[Request]:
        """Those that get a verdict, with the replica's prefill legs among them."""
        ended = _within(self._finished(self._replica), "requests", ends)
        return ended.take(~ended.equal("finish_reason", UNTIMED))

    def evidence(self, ends: TimeRange, requests: Columns[Request], with_others: bool) -> Tables:
        replica, time = self._replica, evidence_range(ends, int(requests.ints("start_ns").min()))
        seen = time.widened(FULL_EVERY_NS, 0).widened(*self._margins_ns)
        tables = Tables(
            steps=_within(self._rows("steps", replica), "steps", time.widened(FULL_EVERY_NS, 0)),
            gauges=_within(self._rows("gauges", None), "gauges", time),
            processes=Columns.of(_described(self._processes, described_range(time), seen)),
            **{table: _within(self._rows(table, replica), table, seen) for table in OF_PROCESSES},
        )
        earlier = TimeRange(time.start_ns - HISTORY_NS, time.start_ns)
        history = _within(self._finished(replica), "requests", earlier)[-HISTORY_REQUESTS:]
        present, tables.running = self._present(replica, time, history)
        tables.requests = Columns.joined(history, present)
        tables.gpus = self._gpus(tables, seen)
        if with_others:
            everyone = Columns.joined(*self._present(None, time, Columns.of()))
            tables.requests = Columns.joined(tables.requests, everyone.take(~everyone.equal("replica", replica)))
        return tables

    def _finished(self, owner: str | None) -> Columns[Request]:
        requests, legs = self._rows("requests", owner), self._rows("legs", owner)
        if not (requests and legs):
            return requests or legs
        if owner not in self._finished_by_owner:
            self._finished_by_owner[owner] = _by_time(Columns.joined(requests, legs), "end_ns")
        return self._finished_by_owner[owner]

    def _present(
        self, owner: str | None, time: TimeRange, earlier: Columns[Request]
    ) -> tuple[Columns[Request], Columns[Request]]:
        """The finished and the running requests of that time.

        One that ends later is seen as a heartbeat listed it, so that its end changes no earlier verdict. Only one that
        no heartbeat listed is seen as it ended.
        """
        everyone, running = self._finished(owner), _within(self._rows("running", owner), "running", time)
        finished, names = _within(everyone, "requests", time), running.keys(_name)
        last = last_of_each(names)
        running = running.take(last[~np.isin(names[last], Columns.joined(earlier, finished).keys(_name))])
        listed = running.keys(_name)[running.ints("end_ns") >= time.end_ns - LISTED_WITHIN_NS]
        later = _within(everyone, "requests", TimeRange(time.end_ns, time.end_ns).widened(0, LATER_NS))
        unlisted = later.take(
            (later.ints("start_ns") < time.end_ns - UNLISTED_NS) & ~np.isin(later.keys(_name), listed)
        )
        return Columns.joined(finished, unlisted), running.take(~np.isin(running.keys(_name), unlisted.keys(_name)))

    def _gpus(self, tables: Tables, seen: TimeRange) -> Columns[GpuSample]:
        """With no steps they are its hosts', back to the first of its requests, to show what the GPUs usually do."""
        if tables.steps:
            uuids = (uuid for uuid in self._uuids if tables.ranks.equal("gpu", uuid).any())
            return Columns.joined(*(_within(self._rows("gpus", uuid), "gpus", seen) for uuid in uuids))
        first_ns = min(seen.start_ns, tables.requests[0].start_ns)
        seen = seen._replace(start_ns=max(first_ns, seen.start_ns + FULL_EVERY_NS - GPU_HISTORY_NS))
        hosts = sorted({self._replica, *(process.host for process in tables.processes)})
        return Columns.joined(*(_within(self._rows("gpus of a host", host), "gpus", seen) for host in hosts))


def _by_time(rows: Columns[Any], time: str) -> Columns[Any]:
    return rows.take(np.argsort(rows.ints(time), kind="stable"))


def _within(rows: Columns[Any], table: str, time: TimeRange) -> Columns[Any]:
    first, stop = rows.ints(TABLES[table].time).searchsorted(time).tolist()
    return rows[first:stop]


def _name(request: Request) -> tuple[str, str, int]:
    """A joined request begins when its client saw it begin, and its running rows when the engine did."""
    return request.replica, request.id, request.arrival_ns or request.start_ns


def _described(processes: list[Process], near: TimeRange, time: TimeRange) -> list[Process]:
    """The last row of each by then. If there is none, as in a recording that lists them at its end, the next."""
    processes = [process for process in processes if near.start_ns <= process.t_ns < near.end_ns]
    by_then = [process for process in processes if process.t_ns < time.end_ns] or processes[::-1]
    return sorted({(each.process, each.pid): each for each in by_then}.values(), key=attrgetter("t_ns", "process"))
