"""Adds up the engines' lives and work in files, as `store/queries/engines.py` does in the store."""

from collections import Counter
from dataclasses import replace

import numpy as np

from laggard.diagnosis.columns import Columns
from laggard.records.engines import WORKER
from laggard.records.groups import grouped
from laggard.records.lives import Life, Served, Work
from laggard.records.rows import Gauge, Process, Records, Request, Step
from laggard.records.times import SECOND


class LifeTally:
    def __init__(self) -> None:
        self._lives: dict[object, Life] = {}

    def add(self, processes: list[Process]) -> None:
        for row in processes:
            if not row.ended and not row.process.startswith(WORKER):
                life = Life(row, row.t_ns)
                key = row.replica, row.host, row.process, row.pid, (row.started_ns or 0) // SECOND, *life.setup.items()
                self._lives.setdefault(key, life).last_ns = row.t_ns

    def lives(self) -> list[Life]:
        return list(self._lives.values())


class LoadTally:
    """Rows must come in time order."""

    def __init__(self) -> None:
        self.served = Served()
        self._stepped: dict[tuple[str, str], Work] = {}
        self._scraped: dict[str, Work] = {}
        self._scrapes = Counter[str]()

    def add(self, requests: Columns[Request], records: Records) -> None:
        self._add_requests(requests.take(~requests.equal("clock", "none")))
        for key, steps in grouped(records.steps, lambda step: (step.replica, step.scheduler)).items():
            work = self._stepped.setdefault(key, Work(key[0], steps[0].start_ns, steps[0].start_ns))
            for step in steps:
                # With async scheduling, steps overlap.
                work.busy_ns += max(0, step.end_ns - max(step.start_ns, work.last_ns))
                work.last_ns = max(work.last_ns, step.end_ns)
                _add_reading(work, step, step.end_ns - step.start_ns)
        for gauge in records.gauges:
            if gauge.running is not None:
                work = self._scraped.setdefault(gauge.replica, Work(gauge.replica, gauge.t_ns, gauge.t_ns))
                work.last_ns = gauge.t_ns
                self._scrapes[gauge.replica] += 1
                _add_reading(work, gauge, gauge.running > 0)

    def work(self) -> list[Work]:
        known = {replica for replica, _ in self._stepped}
        scraped = [
            replace(each, busy_ns=each.running[1] / self._scrapes[replica] * (each.last_ns - each.first_ns))
            for replica, each in self._scraped.items()
            if replica not in known
        ]
        return [*self._stepped.values(), *scraped]

    def _add_requests(self, requests: Columns[Request]) -> None:
        if not requests:
            return
        served, first_ns = self.served, int(requests.ints("start_ns").min())
        served.first_ns = min(served.first_ns, first_ns) if served.requests else first_ns
        served.last_ns = max(served.last_ns, int(requests.ints("end_ns").max()))
        served.requests += len(requests)
        served.replicas.update(requests.tally("replica"))
        for name in ("prompt_tokens", "output_tokens"):
            if not np.isnan(tokens := requests.floats(name)).all():
                setattr(served, name, (getattr(served, name) or 0) + int(np.nansum(tokens)))


def _add_reading(work: Work, row: Step | Gauge, weight: float) -> None:
    if row.running is not None:
        work.running = work.running[0] + row.running * weight, work.running[1] + weight
        work.running_peak = max(work.running_peak or 0, row.running)
    if row.waiting is not None:
        work.waiting_peak = max(work.waiting_peak or 0, row.waiting)
    if row.kv_usage is not None:
        work.kv_usage = work.kv_usage[0] + row.kv_usage * weight, work.kv_usage[1] + weight
        work.kv_usage_peak = max(work.kv_usage_peak or 0, row.kv_usage)
