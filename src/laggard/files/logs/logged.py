"""A batch of a log's requests: as columns, and as objects once those are asked for."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.diagnosis.columns import Columns, Kind, Of, as_array
from laggard.files.file import Row
from laggard.files.logs.marks import Marks
from laggard.files.tables.batches import Cells, Coded
from laggard.files.tables.table import are_labels, label
from laggard.records.cleaning import clean_field, may_need_cleaning
from laggard.records.latency import note_chunks
from laggard.records.rows import INSTANTS, MAX_LABEL_CHARS, MODEL_LOAD, RUN, UNTIMED, Clock, Request, Trace, Wait
from laggard.runtime.measuring import NULL


class Origin(NamedTuple):
    """What all the requests of one reading of a log share."""

    content_hash: str
    part: str  # Their run, where each record holds a request of several.
    clock: Clock
    engine: str
    is_untimed: bool

    def names(self, own_ids: list[str], lines: Array) -> list[str]:
        names = own_ids
        if not are_labels(names):
            pairs = zip(names, lines.tolist(), strict=True)
            names = [(own and label(own)) or f"{self.content_hash}-{line}" for own, line in pairs]
        if self.part:
            names = [f"{name}-{self.part}"[:MAX_LABEL_CHARS] for name in names]
        return [clean_field("id", name) for name in names] if may_need_cleaning("".join(names)) else names

    def request(self, name: str, start_ns: int, end_ns: int) -> Request:
        return Request(name, start_ns, end_ns, "completed", "client", ["client"], self.clock, engine=self.engine)


class LoggedRequests(Columns[Request]):
    def __init__(
        self,
        origin: Origin,
        lines: Array,
        ids: Cells | None,
        marks: Marks,
        outcomes: Coded,
        counts: dict[str, Array],
        labels: dict[str, Callable[[Array], Coded]],
    ) -> None:
        super().__init__(lines.size, makes_rows=True)
        self._origin, self._lines, self._ids, self._marks = origin, lines, ids, marks
        self._ends, self._numbers = {"start_ns": marks.start_ns, "end_ns": marks.end_ns}, counts | marks.instants
        self._labels = labels | {"outcome": outcomes.take}
        if origin.is_untimed:
            codes, reasons = self._coded("finish_reason", "")
            completed = outcomes.where("completed".__eq__)
            self._labels["finish_reason"] = Coded(np.where(completed, len(reasons), codes), [*reasons, UNTIMED]).take
        # It has only the fields that the log lacks. Whatever can be worked out from it holds for every row.
        self._shared = origin.request("", 0, 0)
        for name in {"id", *self._ends, *self._numbers, *self._labels} - {RUN}:
            delattr(self._shared, name)

    def _make(self, kind: Kind, of: Of) -> Array:
        if of is None:
            return self._make_rows(np.arange(len(self)))
        if isinstance(of, str):
            if of == "id":
                return as_array(
                    kind, self._names(np.arange(len(self))) if kind == "object" else self.objects(of).tolist()
                )
            if of in self._labels:
                codes, distinct = self._coded(of)
                return as_array(kind, distinct).take(codes)
            if of in self._ends and kind == "int":
                return self._ends[of]
            if of in self._numbers and kind == "int":
                is_known = ~np.isnan(numbers := self._numbers[of])
                values = np.where(is_known, numbers, 0).astype(int) + (self._marks.start_ns if of in INSTANTS else 0)
                return np.where(is_known, values, NULL)
            if of in self._numbers and kind == "float" and of not in INSTANTS:
                return self._numbers[of]
        read = attrgetter(of) if isinstance(of, str) else of
        with suppress(AttributeError):
            return np.broadcast_to(as_array(kind, [read(self._shared)]), len(self))
        return as_array(kind, list(map(read, self)))

    def _make_items(self, of: Of) -> Columns[Any]:
        return Columns.of(list(self)).items(of)

    def _make_rows(self, places: Array) -> Array:
        start_ns, end_ns = (each[places] for each in self._ends.values())
        requests = list(map(self._origin.request, self._names(places), start_ns.tolist(), end_ns.tolist()))
        for name in self._numbers:
            known = np.flatnonzero((values := self.ints(name)[places]) != NULL)
            for at, value in zip(known.tolist(), values[known].tolist(), strict=True):
                setattr(requests[at], name, value)
        for name in self._labels.keys() - {RUN}:
            for request, value in zip(requests, self._labels[name](places).array(object).tolist(), strict=True):
                setattr(request, name, value)
        return as_array("object", requests)

    def _names(self, places: Array) -> list[str]:
        ids = [""] * places.size if self._ids is None else self._ids.take(places).texts()
        return self._origin.names(ids, self._lines[places])

    def _coded(self, name: str, otherwise: str | None = None) -> Coded:
        read = self._labels.get(name)
        return read(np.arange(len(self))) if read else Coded(np.zeros(len(self), int), [otherwise])

    def with_traces_and_waits(self) -> Iterator[Row]:
        """Yields single requests, each followed by its trace and wait. Runs and gaps are set only on this path."""
        runs, loads = self._coded(RUN).array(object).tolist(), self._marks.load_ns.tolist()
        for place, (request, own_run, load_ns) in enumerate(zip(self, runs, loads, strict=True)):
            if run := self._origin.part or own_run:
                request.labels[RUN] = run
            chunk_ns = [request.start_ns + ns for ns in self._marks.chunks.get(place, ())]
            note_chunks(request, chunk_ns)
            yield request
            if chunk_ns:
                yield Trace(request.id, request.end_ns, request.replica, chunk_ns=chunk_ns)
            if load_ns:
                loaded_ns = request.start_ns + int(load_ns)
                yield Wait(request.id, MODEL_LOAD, request.start_ns, loaded_ns, request.replica, MODEL_LOAD)
