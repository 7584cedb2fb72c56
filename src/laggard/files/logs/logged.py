"""A batch of a log's requests: as columns, and as objects once those are asked for."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.diagnosis.request_columns import Coded, RequestSource
from laggard.files.file import Row
from laggard.files.logs.marks import Marks
from laggard.files.tables.batches import Cells
from laggard.files.tables.table import label
from laggard.records.cleaning import clean_field
from laggard.records.latency import note_chunks
from laggard.records.rows import INSTANTS, MAX_LABEL_CHARS, MODEL_LOAD, RUN, UNTIMED, Clock, Request, Trace, Wait


class Origin(NamedTuple):
    """What all the requests of one reading of a log share."""

    content_hash: str
    part: str  # Their run, where each record holds a request of several.
    clock: Clock
    engine: str
    is_untimed: bool

    def request(self, own_id: str, line: int, start_ns: int, end_ns: int) -> Request:
        name = label(own_id) or f"{self.content_hash}-{line}"
        name = clean_field("id", f"{name}-{self.part}"[:MAX_LABEL_CHARS] if self.part else name)
        return Request(name, start_ns, end_ns, "completed", "client", ["client"], self.clock, engine=self.engine)


class LoggedRequests(RequestSource):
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
        self._origin, self._lines, self._ids, self._marks = origin, lines, ids, marks
        self.start_ns, self.end_ns, self._numbers = marks.start_ns, marks.end_ns, counts | marks.instants
        self._labels, self._coded = labels, {"outcome": outcomes}
        self._blank = origin.request("", 0, 0, 0)
        if origin.is_untimed:
            codes, reasons = self.coded("finish_reason")
            completed = outcomes.where("completed".__eq__)
            self._coded["finish_reason"] = Coded(np.where(completed, len(reasons), codes), [*reasons, UNTIMED])

    def numbers(self, name: str) -> Array | None:
        return self._numbers.get(name)

    def coded(self, name: str) -> Coded:
        if name in self._labels and name not in self._coded:
            self._coded[name] = self._labels[name](np.arange(self._lines.size))
        value = None if name == RUN else getattr(self._blank, name)
        constant = Coded(np.zeros(self._lines.size, np.int8), [tuple(value) if type(value) is list else value])
        return self._coded.get(name, constant)

    def requests(self, rows: Array) -> list[Request]:
        start_ns = self.start_ns[rows]
        ids = [""] * rows.size if self._ids is None else self._ids.take(rows).texts()
        ends = start_ns.tolist(), self.end_ns[rows].tolist()
        requests = list(map(self._origin.request, ids, self._lines[rows].tolist(), *ends))
        for name, numbers in self._numbers.items():
            known = np.flatnonzero(~np.isnan(numbers[rows]))
            values = numbers[rows[known]].astype(int) + (start_ns[known] if name in INSTANTS else 0)
            for at, value in zip(known.tolist(), values.tolist(), strict=True):
                setattr(requests[at], name, value)
        for name in {*self._coded, *self._labels} - {RUN}:
            coded = self._coded[name].take(rows) if name in self._coded else self._labels[name](rows)
            for request, value in zip(requests, coded.array(object).tolist(), strict=True):
                setattr(request, name, value)
        return requests

    def with_traces_and_waits(self) -> Iterator[Row]:
        """Only these have their runs and gaps."""
        runs, loads = self.coded(RUN).array(object).tolist(), self._marks.load_ns.tolist()
        requests = self.requests(np.arange(self._lines.size))
        for place, (request, own_run, load_ns) in enumerate(zip(requests, runs, loads, strict=True)):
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
