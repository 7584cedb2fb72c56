"""Keeps what a replay needs of any number of rows: the latest requests of one model, and its replicas' steps."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.diagnosis.blocks import RecordBlock
from laggard.diagnosis.replay.schedulers import SCHEDULERS
from laggard.diagnosis.replay.steps import Steps, StepSampler
from laggard.diagnosis.replay.traffic import Gaps, Kind, Traffic, can_be_replayed, columns_of
from laggard.errors import LaggardError
from laggard.records.engines import EngineSettings
from laggard.records.groups import grouped
from laggard.records.rows import RUN, Process, Records
from laggard.records.summary import TimeRange
from laggard.runtime.units import several

MAX_REQUESTS = 100_000
MAX_EFFORT = 1_500_000  # In steps.
MIN_REQUESTS = 10
MAX_LEARNED = 8  # Replicas whose steps are read. The others are taken to be like the busiest.
_REPLAYED_FLAGS = {flag for scheduler in SCHEDULERS.values() for flag in scheduler.flags}


@dataclass(frozen=True)
class SeenReplica:
    name: str
    engine: str  # In lower case. "" if it did not say.
    flags: dict[str, str]
    steps: Steps | None


@dataclass(frozen=True)
class Sample:
    traffic: Traffic  # In the order of their starts, from 0.
    gaps: Gaps
    kinds: list[Kind]
    replicas: list[SeenReplica]  # The busiest first.
    notes: list[str]  # What was left out.


@dataclass
class _Life:
    """A replica since its flags last changed."""

    since_ns: int = 0
    processes: dict[str, Process] = field(default_factory=dict)

    def hear(self, process: Process) -> None:
        known = self.processes.get(process.process, process).settings
        if any(
            known[flag] != process.settings[flag] for flag in _REPLAYED_FLAGS & known.keys() & process.settings.keys()
        ):
            self.since_ns, self.processes = min(process.started_ns or process.t_ns, process.t_ns), {}
        self.processes[process.process] = process


class Gatherer:
    """Takes each table's rows in time order."""

    def __init__(self, until_ns: int = TimeRange().end_ns, most_requests: int = MAX_REQUESTS) -> None:
        """What a process says after `until_ns` counts only if it said nothing before."""
        self._until_ns = until_ns
        self.samplers: dict[str, StepSampler] = defaultdict(StepSampler)
        self.earlier = 0  # Requests that were left out for being too many.
        self._most, self._origin_ns, self._unusable = most_requests, 0, 0
        self._parts: list[tuple[Traffic, Gaps]] = []
        self._kinds: dict[Kind, int] = {}
        self._lives: dict[str, _Life] = defaultdict(_Life)
        self._undated_runs: set[str | None] = set()

    def take(self, block: RecordBlock, chosen: Records) -> None:
        """A recording may describe its engine only outside the range that was chosen."""
        self.describe(block.records.processes)
        self.add(chosen)

    def describe(self, processes: list[Process]) -> None:
        for process in processes:
            life = self._lives[process.replica]
            if process.t_ns < self._until_ns or not life.processes:
                life.hear(process)

    def add(self, records: Records) -> None:
        steps, ranks = grouped(records.steps, lambda row: row.replica), grouped(records.ranks, lambda row: row.replica)
        for name in {**steps, **ranks}:
            self.samplers[name].add(steps.get(name, ()), ranks.get(name, ()))
        usable = list(filter(can_be_replayed, records.requests))
        self._unusable += len(records.requests) - len(usable)
        if not usable:
            return
        self._undated_runs |= {each.labels.get(RUN) for each in usable if each.clock != "epoch"}
        self._origin_ns = self._origin_ns or min(each.start_ns for each in usable)
        self._parts.append(columns_of(usable, self._origin_ns, self._kinds))
        while sum(len(traffic) for traffic, _ in self._parts[1:]) >= self._most:
            self.earlier += len(self._parts.pop(0)[0])

    def busiest(self) -> list[str]:
        """The replicas whose steps will be read."""
        return (
            self._chosen(Traffic.joined([traffic for traffic, _ in self._parts]))[1][:MAX_LEARNED]
            if self._parts
            else []
        )

    def sample(self) -> Sample:
        if not self._parts:
            raise _too_few(0, self._unusable)
        if len(self._undated_runs) > 1:
            raise LaggardError("these runs have no dates, so they cannot be replayed together; choose one with --run")
        whole = Traffic.joined([traffic for traffic, _ in self._parts])
        rows, names, notes = self._chosen(whole)
        if (completed := int(whole.completed[rows].sum())) < MIN_REQUESTS:
            raise _too_few(completed, self._unusable)
        places = np.full(len(whole), -1)
        places[rows] = np.arange(rows.size)
        by_part = np.split(places, np.cumsum([len(traffic) for traffic, _ in self._parts])[:-1])
        gaps = Gaps.joined([(gaps, own) for (_, gaps), own in zip(self._parts, by_part, strict=True)])
        first_ms = float(whole.start[rows[0]])
        origin_ns = self._origin_ns + round(first_ms * 1e6)
        replicas = [self._seen(name, origin_ns, place < MAX_LEARNED) for place, name in enumerate(names)]
        return Sample(whole.take(rows).moved(-first_ms), gaps, list(self._kinds), replicas, notes)

    def _chosen(self, whole: Traffic) -> tuple[Array, list[str], list[str]]:
        """The rows to replay, their replicas, and what was left out."""
        kinds, notes = list(self._kinds), []
        by_replica, by_model = Counter[str](), Counter[str]()
        for kind, count in zip(kinds, np.bincount(whole.kind, minlength=len(kinds)).tolist(), strict=True):
            by_replica[kind.replica] += count
            by_model[kind.model] += count
        [(model, _)] = by_model.most_common(1)
        serving = {kind.replica for kind in kinds if kind.model == model}
        names = [name for name, count in by_replica.most_common() if count and name in serving]
        names = [name for name in names if self._engine(name) == self._engine(names[0])]
        rows = np.flatnonzero(np.array([kind.replica in names for kind in kinds])[whole.kind])
        if others := len(whole) - rows.size:
            notes.append(f"It leaves out {several(others, 'request')} to other models or engines; see --only.")
        since_ms = (max(self._lives[name].since_ns for name in names) - self._origin_ns) / 1e6
        if before := int((whole.start[rows] < since_ms).sum()):
            notes.append(f"It leaves out {several(before, 'request')} from before the engine's flags last changed.")
        since = rows[whole.start[rows] >= since_ms]
        since = since[np.argsort(whole.start[since], kind="stable")]
        replica = np.unique([kind.replica for kind in kinds], return_inverse=True)[1][whole.kind[since]]
        rows = since[np.cumsum(whole.take(since).effort(replica)[::-1])[::-1] <= MAX_EFFORT][-self._most :]
        if earlier := self.earlier + since.size - rows.size:
            notes.append(f"It replays the latest {rows.size:,} requests, and leaves out the {earlier:,} before them.")
        if self._unusable:
            notes.append(f"It leaves out {several(self._unusable, 'request')} without output, token counts or a start.")
        present = {kinds[kind].replica for kind in np.unique(whole.kind[rows]).tolist()}
        return rows, [name for name in names if name in present], notes

    def _engine(self, name: str) -> str:
        return EngineSettings.of(list(self._lives[name].processes.values())).name

    def _seen(self, name: str, origin_ns: int, with_steps: bool) -> SeenReplica:
        life = self._lives[name]
        processes = list(life.processes.values())
        steps = self.samplers[name].steps(processes, origin_ns, life.since_ns) if with_steps else None
        flags = {flag: value for process in processes for flag, value in process.settings.items()}
        return SeenReplica(name, self._engine(name), flags, steps)


def _too_few(completed: int, unusable: int) -> LaggardError:
    if unusable > completed:
        return LaggardError(
            "a replay needs each request's start time and its prompt and output tokens, and these requests lack them"
        )
    return LaggardError(
        f"a replay needs {MIN_REQUESTS} completed requests under the present flags, and there are {completed}; "
        "give a longer range"
    )
