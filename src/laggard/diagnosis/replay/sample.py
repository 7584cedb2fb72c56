"""Keeps what a replay needs of any number of rows: the latest requests of one model, and its replicas' steps."""

from collections import defaultdict
from collections.abc import Mapping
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
from laggard.records.legs import has_legs
from laggard.records.rows import RUN, Process, Records
from laggard.records.summary import TimeRange
from laggard.runtime.units import several

MAX_REQUESTS = 100_000
MAX_EFFORT = 1_500_000  # In steps.
MIN_REQUESTS = 10
SAME_WITHIN = 0.03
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

    @property
    def has_known_flags(self) -> bool:
        """Another engine is replayed as if it were vLLM, but vLLM's flags are no advice for it."""
        return self.replicas[0].engine in (*SCHEDULERS, "")


def _differ(one: Mapping[str, str], other: Mapping[str, str]) -> bool:
    """In a flag that can be replayed. The cache's size follows the free memory, and so is never quite the same."""
    pairs = ((one[flag], other[flag]) for flag in _REPLAYED_FLAGS & one.keys() & other.keys())
    return any(
        abs(int(a) - int(b)) > SAME_WITHIN * int(a) if a.isdecimal() and b.isdecimal() else a != b for a, b in pairs
    )


@dataclass
class _Life:
    """A replica since its flags last changed."""

    since_ns: int = 0
    processes: dict[str, Process] = field(default_factory=dict)

    @property
    def flags(self) -> dict[str, str]:
        return {flag: value for process in self.processes.values() for flag, value in process.settings.items()}

    def hear(self, process: Process) -> None:
        if _differ(self.processes.get(process.process, process).settings, process.settings):
            self.since_ns, self.processes = min(process.started_ns or process.t_ns, process.t_ns), {}
        self.processes[process.process] = process


class SampleBuilder:
    """Takes each table's rows in time order."""

    def __init__(
        self,
        until_ns: int = TimeRange().end_ns,
        most_requests: int = MAX_REQUESTS,
        most_effort: int = MAX_EFFORT,
        most_steps: int | None = None,
    ) -> None:
        """What a process says after `until_ns` counts only if it said nothing before."""
        self._until_ns, self._most_effort = until_ns, most_effort
        self.samplers: dict[str, StepSampler] = defaultdict(lambda: StepSampler(most=most_steps))
        self.earlier = 0  # Requests that were left out for being too many.
        self._most, self._origin_ns, self._unusable, self._failed = most_requests, 0, 0, 0
        self._parts: list[tuple[Traffic, Gaps]] = []
        self._kinds: dict[Kind, int] = {}
        self._lives: dict[str, _Life] = defaultdict(_Life)
        self._with_legs: set[str] = set()  # Replicas whose prompts were read elsewhere.
        self._undated_runs: set[str | None] = set()

    def take(self, block: RecordBlock, chosen: Records) -> None:
        """A recording may describe its engine only outside the range that was chosen."""
        self.describe(block.rows.others.processes)
        self.add(chosen)

    def describe(self, processes: list[Process]) -> None:
        for process in processes:
            life = self._lives[process.replica]
            if process.t_ns < self._until_ns or process.process not in life.processes:
                life.hear(process)

    def add(self, records: Records) -> None:
        steps, ranks = grouped(records.steps, lambda row: row.replica), grouped(records.ranks, lambda row: row.replica)
        for name in {**steps, **ranks}:
            self.samplers[name].add(steps.get(name, ()), ranks.get(name, ()))
        usable = list(filter(can_be_replayed, records.requests))
        self._unusable += len(records.requests) - len(usable)
        self._failed += sum(each.outcome == "failed" for each in records.requests)
        self._with_legs |= {each.replica for each in usable if has_legs(each)}
        if not usable:
            return
        self._undated_runs |= {each.labels.get(RUN) for each in usable if each.clock != "epoch"}
        self._origin_ns = self._origin_ns or min(each.start_ns for each in usable)
        self._parts.append(columns_of(usable, self._origin_ns, self._kinds))
        while sum(len(traffic) for traffic, _ in self._parts[1:]) >= self._most:
            self.earlier += len(self._parts.pop(0)[0])

    def busiest(self) -> list[str]:
        """The replicas whose steps will be read."""
        return self._chosen(self._whole())[1][:MAX_LEARNED] if self._parts else []

    def _whole(self) -> Traffic:
        return Traffic.joined([traffic for traffic, _ in self._parts])

    def sample(self) -> Sample:
        if not self._parts:
            raise _too_few(0, self._unusable)
        if len(self._undated_runs) > 1:
            raise LaggardError("these runs have no dates, so they cannot be replayed together; choose one with --run")
        whole = self._whole()
        rows, names, notes = self._chosen(whole)
        if (completed := int(whole.completed[rows].sum())) < MIN_REQUESTS:
            raise _too_few(completed, self._unusable)
        if self._with_legs.intersection(names):
            raise LaggardError("these calls had prefill and decode on separate engines, which cannot be replayed")
        places = np.full(len(whole), -1)
        places[rows] = np.arange(rows.size)
        by_part = np.split(places, np.cumsum([len(traffic) for traffic, _ in self._parts])[:-1])
        gaps = Gaps.joined([(gaps, own) for (_, gaps), own in zip(self._parts, by_part, strict=True)])
        first_ms = float(whole.start[rows[0]])
        origin_ns = self._origin_ns + round(first_ms * 1e6)
        replicas = [self._seen(name, origin_ns, place < MAX_LEARNED) for place, name in enumerate(names)]
        return Sample(whole.take(rows).moved(-first_ms), gaps, list(self._kinds), replicas, notes)

    def _chosen(self, whole: Traffic) -> tuple[Array, list[str], list[str]]:
        """The rows to replay in the order of their starts, their replicas, and what was left out."""
        names, of_kind = np.unique([kind.replica for kind in self._kinds], return_inverse=True)
        models, model_of_kind = np.unique([kind.model for kind in self._kinds], return_inverse=True)
        replica, model = of_kind[whole.kind], model_of_kind[whole.kind]

        def busiest_first(rows: Array) -> list[int]:
            counts = np.bincount(replica[rows])
            return [place for place in np.argsort(-counts, kind="stable").tolist() if counts[place]]

        serving = busiest_first(model == np.bincount(model, minlength=models.size).argmax())
        serving = [place for place in serving if self._engine(names[place]) == self._engine(names[serving[0]])]
        alike = np.flatnonzero(np.isin(replica, serving))
        since = alike[whole.start[alike] >= self._since_ms(whole, {names[it]: replica == it for it in serving})]
        since = since[np.argsort(whole.start[since], kind="stable")]
        effort_left = np.cumsum(whole.take(since).effort(replica[since])[::-1])[::-1]
        rows = since[effort_left <= self._most_effort][-self._most :]
        left_out = {
            "to other models or engines; see --only": len(whole) - alike.size,
            "from before the engine's flags last changed": alike.size - since.size,
            f"from before the latest {rows.size:,}": self.earlier + since.size - rows.size,
            "without output, token counts or a start": self._unusable,
        }
        notes = [f"It leaves out {several(count, 'request')} {why}." for why, count in left_out.items() if count]
        if self._failed:
            notes.append(f"{several(self._failed, 'request')} failed. Objectives count those, and the replay does not.")
        return rows, [str(names[place]) for place in busiest_first(rows)], notes

    def _since_ms(self, whole: Traffic, replicas: Mapping[str, Array]) -> float:
        """When the flags last changed, on a replica or as one was replaced by another. Each comes with its rows."""
        since_ms = (max(self._lives[name].since_ns for name in replicas) - self._origin_ns) / 1e6
        spans = {name: (whole.start[rows].min(), whole.start[rows].max()) for name, rows in replicas.items()}
        newest = max(spans, key=lambda name: spans[name][0])
        first, last = spans[newest]
        for name, (_, until) in spans.items():
            if until < (first + last) / 2 and _differ(self._lives[name].flags, self._lives[newest].flags):
                since_ms = max(since_ms, until + 1e-3)
        return since_ms

    def _engine(self, name: str) -> str:
        return EngineSettings.of(list(self._lives[name].processes.values())).name

    def _seen(self, name: str, origin_ns: int, with_steps: bool) -> SeenReplica:
        life = self._lives[name]
        processes = list(life.processes.values())
        steps = self.samplers[name].steps(processes, origin_ns, life.since_ns) if with_steps else None
        return SeenReplica(name, self._engine(name), life.flags, steps)


def _too_few(completed: int, unusable: int) -> LaggardError:
    if unusable > completed:
        return LaggardError(
            "a replay needs each request's start time and its prompt and output tokens, and these requests lack them"
        )
    return LaggardError(
        f"a replay needs {MIN_REQUESTS} completed requests under the present flags, and there are {completed}; "
        "give a longer range"
    )
