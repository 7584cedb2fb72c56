"""Requests as columns, so that the millions of a log are added up without an object for each.

`columns` works the other way round: it starts from rows, and keeps each array for the many windows that ask again.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from laggard.diagnosis.arrays import Array, floats
from laggard.diagnosis.blocks import RecordBlock, diagnose_by_run
from laggard.records.rows import INSTANTS, RUN, Process, Records, Request, Verdict


class Coded(NamedTuple):
    """A column of values that repeat. A value may be listed twice, or be of no row."""

    codes: Array  # For each row, its place in `values`.
    values: list[Any]

    @classmethod
    def of(cls, values: Iterable[Hashable]) -> "Coded":
        places: dict[Hashable, int] = {}
        return cls(np.array([places.setdefault(value, len(places)) for value in values], dtype=int), list(places))

    def mapped(self, function: Callable[[Any], Any]) -> "Coded":
        return Coded(self.codes, list(map(function, self.values)))

    def array(self, dtype: type) -> Array:
        values: Array = np.array(self.values, dtype=dtype)
        return values.repeat(self.codes.size) if values.size == 1 else values.take(self.codes)

    def where(self, test: Callable[[Any], object]) -> Array:
        return self.mapped(test).array(bool)

    def take(self, rows: Array) -> "Coded":
        return Coded(self.codes[rows], self.values)


class RequestSource(ABC):
    """Some requests. A column has the name of a field of Request, or is RUN."""

    start_ns: Array
    end_ns: Array

    @abstractmethod
    def requests(self, rows: Array) -> list[Request]: ...

    @abstractmethod
    def numbers(self, name: str) -> Array | None:
        """NaN is unmeasured, and None says that all are. An instant counts from the request's start."""

    @abstractmethod
    def coded(self, name: str) -> Coded:
        """A list comes as a tuple."""


class _Listed(RequestSource):
    def __init__(self, requests: list[Request]) -> None:
        self._requests = requests
        self.start_ns = np.array([each.start_ns for each in requests], dtype=int)
        self.end_ns = np.array([each.end_ns for each in requests], dtype=int)

    def requests(self, rows: Array) -> list[Request]:
        return list(map(self._requests.__getitem__, rows.tolist()))

    def numbers(self, name: str) -> Array | None:
        values = list(map(attrgetter(name), self._requests))
        if values.count(None) == len(values):
            return None
        if name in INSTANTS:
            values = [None if t is None else t - each.start_ns for t, each in zip(values, self._requests, strict=True)]
        return floats(values)

    def coded(self, name: str) -> Coded:
        if name == RUN:
            return Coded.of(each.labels.get(RUN) for each in self._requests)
        values = list(map(attrgetter(name), self._requests))
        return Coded.of(map(tuple, values) if values and type(values[0]) is list else values)


class RequestColumns:
    """Chosen rows of several sources, in no particular order."""

    def __init__(self, parts: Iterable[tuple[RequestSource, Array]] = ()) -> None:
        self._parts = [(source, rows) for source, rows in parts if rows.size]

    @classmethod
    def of(cls, source: RequestSource | list[Request]) -> "RequestColumns":
        source = _Listed(source) if isinstance(source, list) else source
        return cls([(source, np.arange(source.end_ns.size))])

    def __len__(self) -> int:
        return sum(rows.size for _, rows in self._parts)

    def __add__(self, other: "RequestColumns") -> "RequestColumns":
        return RequestColumns(self._parts + other._parts)

    def __iter__(self) -> Iterator[Request]:
        """In the order of the columns. Those of a log are made anew each time."""
        return chain.from_iterable(source.requests(rows) for source, rows in self._parts)

    @property
    def are_objects(self) -> bool:
        """Then they take some five times the memory."""
        return any(isinstance(source, _Listed) for source, _ in self._parts)

    def in_time_order(self) -> list[Request]:
        return sorted(self, key=attrgetter("end_ns", "id"))

    def where(self, chosen: Array) -> "RequestColumns":
        if chosen.all():
            return self
        masks = np.split(chosen, np.cumsum([rows.size for _, rows in self._parts])[:-1])
        return RequestColumns((source, rows[mask]) for (source, rows), mask in zip(self._parts, masks, strict=True))

    def having(self, name: str, value: object) -> "RequestColumns":
        return self.where(self.equal(name, value))

    @cached_property
    def start_ns(self) -> Array:
        return self._joined(attrgetter("start_ns"), int)

    @cached_property
    def end_ns(self) -> Array:
        return self._joined(attrgetter("end_ns"), int)

    @property
    def latency_ns(self) -> Array:
        return (self.end_ns - self.start_ns).astype(float)

    def numbers(self, name: str) -> Array:
        def of(source: RequestSource) -> Array:
            return np.full(source.end_ns.size, np.nan) if (own := source.numbers(name)) is None else own

        return self._joined(of, float)

    def have_any(self, names: Sequence[str]) -> Array:
        """Whether each has one of these numbers."""

        def of(source: RequestSource) -> Array:
            measured = [~np.isnan(own) for own in map(source.numbers, names) if own is not None]
            return np.asarray(np.any([np.zeros(source.end_ns.size, bool), *measured], axis=0))

        return self._joined(of, bool)

    def test(self, name: str, test: Callable[[Any], object]) -> Array:
        return self._joined(lambda source: source.coded(name).where(test), bool)

    def equal(self, name: str, value: object) -> Array:
        return self.test(name, lambda each: each == value)

    def counts(self, name: str) -> Counter[Any]:
        found = Counter[Any]()
        for source, rows in self._parts:
            codes, values = source.coded(name)
            counts = np.bincount(codes[rows]) if len(values) > 1 else np.array([rows.size])
            for code in np.flatnonzero(counts).tolist():
                found[values[code]] += int(counts[code])
        return found

    def values(self, name: str) -> list[Any]:
        return list(self._joined(lambda source: source.coded(name).array(object), object).tolist())

    def _joined(self, column: Callable[[RequestSource], Array], dtype: type) -> Array:
        wholes = ((column(source), rows) for source, rows in self._parts)
        pieces = [whole if whole.size == rows.size else whole[rows] for whole, rows in wholes]
        return np.concatenate([np.empty(0, dtype), *pieces])


@dataclass
class ColumnRecords:
    requests: RequestColumns
    others: Records  # The other tables. Its `requests` is empty.

    @classmethod
    def of(cls, records: Records) -> "ColumnRecords":
        return cls(RequestColumns.of(records.requests), replace(records, requests=[]))

    @cached_property
    def records(self) -> Records:
        return replace(self.others, requests=self.requests.in_time_order())


@dataclass
class ColumnBlock:
    """A RecordBlock whose requests become objects only if something asks for them."""

    rows: ColumnRecords
    diagnose: Callable[[list[Request]], Iterable[Verdict]]
    processes: list[Process] = field(default_factory=list)

    @classmethod
    def alone(cls, rows: ColumnRecords) -> "ColumnBlock":
        """One that holds its own evidence."""
        return cls(rows, lambda requests: diagnose_by_run(rows.records, requests))

    def of_objects(self) -> RecordBlock:
        return RecordBlock(self.rows.records, self.diagnose, self.processes)

    def stored_verdicts(self, requests: RequestColumns) -> tuple[list[Verdict], RequestColumns]:
        if not self.rows.others.verdicts:
            return [], requests
        stored, unjudged = self.of_objects().stored_verdicts(requests.in_time_order())
        return stored, RequestColumns.of(unjudged)
