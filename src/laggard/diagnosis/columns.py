"""Rows that can be read as arrays.

A collector judges each row again and again, as part of many windows. So a column is worked out once, for the rows
that came together, and a window only joins and cuts such arrays. A log has millions of rows, which come as columns
and become objects only where those are read.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from itertools import chain
from operator import attrgetter
from typing import Any, Literal, TypeVar, overload

import numpy as np

from laggard.diagnosis.arrays import Array, ranges
from laggard.records.rows import Gauge, GpuSample, HostSample, Pause, Process, RankStep, Records, Request, Step, Wait
from laggard.runtime.measuring import NULL

Row = TypeVar("Row")
Kind = Literal["int", "float", "key", "object", "count"]
# A field's name, a function of the row, or None for the row itself. A function's values are remembered under the
# function, so it must be defined once, and not be a lambda that each call makes anew.
Of = str | Callable[[Any], Any] | None


class Columns(Sequence[Row]):
    """The arrays are shared, so never change one."""

    def __init__(self, size: int, makes_rows: bool = False) -> None:
        """With `makes_rows`, row objects are made on demand, so two selections may not share the same object."""
        self._size, self.makes_rows = size, makes_rows
        self._columns: dict[tuple[Kind, Of], Array] = {}
        self._items: dict[Of, Columns[Any]] = {}

    @staticmethod
    def of(rows: Sequence[Row] = ()) -> "Columns[Row]":
        return rows if isinstance(rows, Columns) else _Listed(rows)

    @staticmethod
    def joined(*parts: "Columns[Row]") -> "Columns[Row]":
        filled = [part for part in parts if part]
        return _Joined(filled) if len(filled) > 1 else filled[0] if filled else _Listed(())

    def ints(self, of: Of) -> Array:
        return self.column("int", of)

    def floats(self, of: Of) -> Array:
        """None becomes NaN."""
        return self.column("float", of)

    def keys(self, of: Of) -> Array:
        """The values' hashes, which are quick to compare. Their order means nothing."""
        return self.column("key", of)

    def objects(self, of: Of) -> Array:
        return self.column("object", of)

    def counts(self, of: Of) -> Array:
        """The length of each row's list."""
        return self.column("count", of)

    def equal(self, of: Of, value: object) -> Array:
        return np.asarray(self.keys(of) == hash(value))

    def column(self, kind: Kind, of: Of) -> Array:
        if (made := self._columns.get((kind, of))) is None:
            made = self._columns[kind, of] = self._make(kind, of)
        return made

    def items(self, of: Of) -> "Columns[Any]":
        """The items of all rows' lists, end to end."""
        if of not in self._items:
            self._items[of] = self._make_items(of)
        return self._items[of]

    def row_of_items(self, of: Of) -> Array:
        return np.repeat(np.arange(self._size), self.counts(of))

    def take(self, chosen: Array | slice) -> "Columns[Row]":
        """Selects rows by their indices, a boolean mask or a slice."""
        if isinstance(chosen, slice):
            size = len(range(self._size)[chosen])
            return self if size == self._size else _Taken(self, chosen, size)
        if chosen.dtype != bool:
            return _Taken(self, chosen, chosen.size)
        return self if chosen.all() else self.take(np.flatnonzero(chosen))

    def places_by(self, of: Of) -> dict[Any, Array]:
        """The places of the rows with each value, in the order in which the values first appear."""
        if not self._size:
            return {}
        keys, values = self.keys(of), self.objects(of)
        if (keys == keys[0]).all():
            return {values[0]: np.arange(self._size)}
        order = np.argsort(keys, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)
        return {values[places[0]]: places for places in sorted(groups, key=lambda places: places[0])}

    def grouped(self, of: Of) -> dict[Any, "Columns[Row]"]:
        places = self.places_by(of)
        return {value: self if len(places) == 1 else self.take(own) for value, own in places.items()}

    def tally(self, of: Of) -> Counter[Any]:
        return Counter({value: places.size for value, places in self.places_by(of).items()})

    def rows_at(self, places: Array) -> Array:
        are_made = not self.makes_rows or ("object", None) in self._columns
        return self.objects(None)[places] if are_made else self._make_rows(places)

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Row]:
        rows: list[Row] = self.objects(None).tolist()
        return iter(rows)

    @overload
    def __getitem__(self, place: int) -> Row: ...
    @overload
    def __getitem__(self, place: slice) -> "Columns[Row]": ...
    def __getitem__(self, place: int | slice) -> Any:
        return self.take(place) if isinstance(place, slice) else self.objects(None)[place]

    def _make_rows(self, places: Array) -> Array:
        return self.objects(None)[places]

    @abstractmethod
    def _make(self, kind: Kind, of: Of) -> Array: ...

    @abstractmethod
    def _make_items(self, of: Of) -> "Columns[Any]": ...


def as_array(kind: Kind, values: Sequence[Any]) -> Array:
    if kind == "int":
        return np.array([NULL if value is None else value for value in values], np.int64)
    if kind == "float":
        return np.array(values, float)
    if kind == "object":
        return np.fromiter(values, object, len(values))
    return np.fromiter(map(hash if kind == "key" else len, values), np.int64, len(values))


class _Listed(Columns[Row]):
    def __init__(self, rows: Sequence[Row]) -> None:
        super().__init__(len(rows))
        self._rows = rows

    def _values(self, of: Of) -> Sequence[Any]:
        return self._rows if of is None else list(map(attrgetter(of) if isinstance(of, str) else of, self._rows))

    def _make(self, kind: Kind, of: Of) -> Array:
        return as_array(kind, self._values(of))

    def _make_items(self, of: Of) -> Columns[Any]:
        return _Listed(list(chain.from_iterable(self._values(of))))


class _Joined(Columns[Row]):
    def __init__(self, parts: list[Columns[Row]]) -> None:
        super().__init__(sum(map(len, parts)), any(part.makes_rows for part in parts))
        self._parts = parts

    def _make(self, kind: Kind, of: Of) -> Array:
        return np.concatenate([part.column(kind, of) for part in self._parts])

    def _make_rows(self, places: Array) -> Array:
        rows, first = np.empty(places.size, object), 0
        for part in self._parts:
            if (own := (places >= first) & (places < first + len(part))).any():
                rows[own] = part.rows_at(places[own] - first)
            first += len(part)
        return rows

    def _make_items(self, of: Of) -> Columns[Any]:
        return Columns.joined(*(part.items(of) for part in self._parts))


class _Taken(Columns[Row]):
    def __init__(self, whole: Columns[Row], chosen: Array | slice, size: int) -> None:
        super().__init__(size, whole.makes_rows)
        self._whole, self._chosen = whole, chosen

    def _make(self, kind: Kind, of: Of) -> Array:
        if self.makes_rows and of is None and kind == "object":
            return self._make_rows(np.arange(self._size))
        return self._whole.column(kind, of)[self._chosen] if self._size else as_array(kind, ())

    def _make_rows(self, places: Array) -> Array:
        return self._whole.rows_at(np.arange(len(self._whole))[self._chosen][places])

    def _make_items(self, of: Of) -> Columns[Any]:
        counts = self._whole.counts(of)
        return self._whole.items(of).take(ranges((np.cumsum(counts) - counts)[self._chosen], counts[self._chosen]))


def latency_ns(requests: Columns[Request]) -> Array:
    return (requests.ints("end_ns") - requests.ints("start_ns")).astype(float)


def since_start_ns(requests: Columns[Request], instant: str) -> Array:
    t_ns = requests.ints(instant)
    return np.where(t_ns == NULL, np.nan, t_ns - requests.ints("start_ns"))


def in_time_order(requests: Columns[Request]) -> Columns[Request]:
    """Sorts by end, and then by id."""
    order = np.argsort(end_ns := requests.ints("end_ns"), kind="stable")
    ties = np.flatnonzero(np.diff(end_ns[order]) == 0)
    if (tied := np.union1d(ties, ties + 1)).size:
        places = order[tied]
        order[tied] = places[np.lexsort((requests.objects("id")[places], end_ns[places]))]
    return requests.take(order)


@dataclass
class Tables:
    """The part of `Records` that the diagnosis reads."""

    requests: Columns[Request] = field(default_factory=Columns.of)
    running: Columns[Request] = field(default_factory=Columns.of)
    legs: Columns[Request] = field(default_factory=Columns.of)
    steps: Columns[Step] = field(default_factory=Columns.of)
    ranks: Columns[RankStep] = field(default_factory=Columns.of)
    pauses: Columns[Pause] = field(default_factory=Columns.of)
    waits: Columns[Wait] = field(default_factory=Columns.of)
    host: Columns[HostSample] = field(default_factory=Columns.of)
    gauges: Columns[Gauge] = field(default_factory=Columns.of)
    gpus: Columns[GpuSample] = field(default_factory=Columns.of)
    processes: Columns[Process] = field(default_factory=Columns.of)

    @classmethod
    def of(cls, records: "Records | Tables") -> "Tables":
        return cls(*(Columns.of(getattr(records, each.name)) for each in fields(cls)))
