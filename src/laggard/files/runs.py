"""Keeps the runs of a file apart."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from laggard.diagnosis.columns import Columns
from laggard.errors import LaggardError
from laggard.files.gpus.lining_up import RequestRange
from laggard.files.tables.fields import FieldNames
from laggard.files.tables.numbers import readable
from laggard.files.tables.table import label
from laggard.records.groups import grouped
from laggard.records.rows import MAX_LABEL_CHARS, RUN, Records, Request

MAX_RUNS = 100  # Some logs call each request a run.
_ABOUT = FieldNames(
    {
        "label": "tag run_label run_name name engine engine_name scenario strategy",
        "rate": "request_rate traffic_request_rate qps_target target_qps requested_rate",
        "concurrency": "max_concurrency maximum_request_concurrency max_request_concurrency num_concurrency users",
    }
)


def run_name(position: int, record: Mapping[str, Any], path: Sequence[str | int] = ()) -> str:
    """Such as `1 4/s`: its place, the keys above it, and what its record says of its load."""
    about = {
        match.field: value for key, value in reversed(list(record.items())) if value and (match := _ABOUT.match(key))
    }
    parts = [str(position), *(label(key)[:40] for key in (*path, about.get("label")))]
    rate, limit = (next(iter(readable(float, [str(about.get(key))])), 0) for key in ("rate", "concurrency"))
    if 0 < rate < 1e9:
        parts.append(f"{rate:g}/s")
    if 0 < limit < 1e9 and limit == int(limit):  # SGLang's `concurrency` is a measured mean.
        parts.append(f"concurrency {limit:.0f}")
    return " ".join(filter(None, parts))[:MAX_LABEL_CHARS]


def find_run(names: Collection[str], choice: str) -> str | None:
    """`choice` is a run's name, its first word, the rest of it, or its index from 0 as the load tools count."""
    by_place = {str(place): name for place, name in enumerate(names)}
    numbered = [name for name in reversed(list(names)) if name[:1].isdigit()]
    by_part = {name.partition(" ")[part]: name for part in (2, 0) for name in numbered}
    return choice if choice in names else (by_place | by_part).get(choice)


def unknown_run(names: Collection[str], choice: str) -> LaggardError:
    if not any(names):
        return LaggardError(f"these sources have no runs, or over {MAX_RUNS}; leave --run out")
    listed = ", ".join(repr(name[:40]) for name in names)
    return LaggardError(f"no run is called {choice[:80]!r}; give one of {listed}")


class LoadRuns:
    """The runs met so far, in the order of the files."""

    def __init__(self) -> None:
        self._first_file = 0
        self._stretches: dict[str, RequestRange] = {}
        self._models: defaultdict[str, set[str]] = defaultdict(set)
        self._last_ids: dict[str | None, set[str]] = {}
        self._whole, self._lined_up = RequestRange(), False
        self.too_many = False

    @property
    def names(self) -> list[str]:
        return list(self._stretches)

    def meet(self, request: Request, file_number: int = 0) -> None:
        """Every sweep has a run 0, so the runs of later files say which file they are from."""
        if self.too_many or not (name := request.labels.get(RUN)):
            return
        self._first_file = self._first_file or file_number
        if file_number != self._first_file:
            name = f"file {file_number}: {name}"[:MAX_LABEL_CHARS]
            request.labels = {**request.labels, RUN: name}
        if name not in self._stretches:
            self._stretches[name] = RequestRange()
            if len(self._stretches) > MAX_RUNS:
                self.too_many, self._stretches = True, {}

    def pool_if_too_many(self, requests: Columns[Request]) -> None:
        if self.too_many:
            for request in requests:
                request.labels = {name: value for name, value in request.labels.items() if name != RUN}

    def find(self, choice: str) -> str | None:
        return find_run(self._stretches, choice)

    def place(self, block: Records) -> None:
        """Notes when each run was, and of which models. A block of readings must follow the requests of its time."""
        self._whole.widen(Columns.of(block.requests))
        self._lined_up = self._lined_up or any(self._whole.holds(sample.t_ns) for sample in block.gpus)
        for name, own in grouped(block.requests, lambda request: request.labels.get(RUN, "")).items():
            if name in self._stretches:
                self._stretches[name].widen(Columns.of(own))
                self._models[name].update(each.model for each in own)

    def split(self, block: Records) -> dict[str, Records]:
        """Blocks must come in the order in which they were read."""
        self.place(block)
        requests = grouped(block.requests, lambda request: request.labels.get(RUN))
        run_of = {(each.end_ns, each.id): name for name, own in requests.items() for each in own}
        traces = grouped(block.traces, lambda trace: run_of.get((trace.end_ns, trace.id)))
        verdicts = grouped(block.verdicts, lambda verdict: run_of.get((verdict.end_ns, verdict.id)))
        # A flow ends after its requests, so they may be in the block before.
        earlier_ids = self._last_ids
        self._last_ids = {name: {each.id for each in own} for name, own in requests.items()}
        parts = {}
        for name, stretch in self._stretches.items():
            own, models = requests.get(name, []), {"", *self._models[name]}
            ids = earlier_ids.get(name, set()) | self._last_ids.get(name, set())
            parts[name] = replace(
                block,
                requests=own,
                running=[each for each in block.running if each.labels.get(RUN) == name],
                traces=traces.get(name, []),
                verdicts=verdicts.get(name, []),
                flows=[flow for flow in block.flows if not ids.isdisjoint(flow.request_ids)],
                gpus=[sample for sample in block.gpus if not self._lined_up or stretch.holds(sample.t_ns)],
                processes=[each for each in block.processes if each.model in models or len(models) == 1],
            )
        return parts
