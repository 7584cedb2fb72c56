"""Reads each row of evidence once. A judge keeps it for the next slots, and this knows what that judge has.

The store stays the truth: a row that comes for a time already read cuts off what is kept from that time on.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from laggard.collector.judging import arrow
from laggard.collector.judging.job import Piece, Source
from laggard.diagnosis.arrays import Array
from laggard.records.evidence import AFTER_NS, SLOT_NS, hull
from laggard.records.rows import TABLES, Request
from laggard.records.summary import TimeRange
from laggard.records.times import SECOND
from laggard.store.database import Database
from laggard.store.queries import evidence
from laggard.store.queries.arrivals import Arrival
from laggard.store.queries.evidence import KINDS

MAX_KEPT_BYTES = 400 * 10**6  # In one judge. Beyond this, some rows are read again for each slot.
REQUEST_BYTES, ROW_BYTES = 3000, 250  # With the arrays that are made of them.
UNUSED_S = 60
REACH_KEPT = 0.995  # From one slot to the next. So a long request's rows are still there for the next long one.


class _Kept(NamedTuple):
    number: int
    times: Array  # Of the rows that are still of use.
    gpus: frozenset[str]  # Those that its ranks ran on.
    size: int  # The judge keeps all these rows for as long as it needs one.


@dataclass
class _Held:
    """All of a source's rows in some range of time."""

    time: TimeRange
    pieces: list[_Kept] = field(default_factory=list)
    reach_ns: float = 0  # How far back its slots have lately looked.
    used_s: float = 0

    def narrow(self, to: TimeRange) -> None:
        start_ns, end_ns = max(to.start_ns, self.time.start_ns), min(to.end_ns, self.time.end_ns)
        self.time, kept = TimeRange(start_ns, max(start_ns, end_ns)), []
        for piece in self.pieces:
            if piece.times[0] < start_ns or piece.times[-1] >= end_ns:
                piece = piece._replace(times=piece.times[slice(*piece.times.searchsorted(self.time))])
            kept.append(piece)
        self.pieces = [piece for piece in kept if piece.times.size]


class Pieces:
    def __init__(self, database: Database, has_rows: Callable[[str, int], bool]) -> None:
        """`has_rows` says whether a table has any from some time on."""
        self.has_rows = has_rows
        self._database, self._held, self._numbers = database, dict[Source, _Held](), count()
        self._unsent: dict[int, bytes] = {}
        self._needed: dict[Source, TimeRange] = {}
        self._first_needed: dict[Source, TimeRange] = {}

    def forget_after(self, arrivals: Iterable[Arrival]) -> None:
        first_ns: dict[tuple[str, str | None], int] = {}
        for arrival in arrivals:
            # Running requests are read without those that have ended.
            for table in (arrival.table, "running") if arrival.table == "requests" else (arrival.table,):
                for key in ((table, arrival.replica), (table, None)):
                    first_ns[key] = min(first_ns.get(key, arrival.first_ns), arrival.first_ns)
        for (kind, owner), held in self._held.items():
            table, whose, _ = KINDS[kind]
            t_ns = first_ns.get((table, owner if whose == "replica" else None))
            if t_ns is not None and t_ns < held.time.end_ns:
                held.narrow(TimeRange(0, _on_grid(t_ns, SLOT_NS)))

    def need(self, needs: Mapping[Source, TimeRange]) -> None:
        """Reads what the judge lacks of them, with one query for all owners that lack the same.

        A source's first need in a job is its slots' evidence. Any more is history, which may lie hours before that.
        """
        missing = defaultdict[tuple[str, bool, TimeRange], list[Any]](list)
        for source, (start_ns, end_ns) in needs.items():
            if not self.has_rows(KINDS[source.kind].table, 0):
                continue
            span = TimeRange(_on_grid(start_ns), end_ns)
            self._first_needed.setdefault(source, span)
            span = self._needed[source] = hull([span, self._needed.get(source, span)])
            held = self._held.get(source)
            if not held or span.start_ns > held.time.end_ns or span.end_ns < held.time.start_ns:
                held = self._held[source] = _Held(TimeRange(span.start_ns, span.start_ns))
            for gap in (TimeRange(span.start_ns, held.time.start_ns), TimeRange(held.time.end_ns, span.end_ns)):
                if gap.start_ns < gap.end_ns:
                    missing[source.kind, source.owner is None, gap].append(source.owner)
        for (kind, is_shared, gap), owners in missing.items():
            by_owner: dict[Any, Any] = {}
            if self.has_rows(KINDS[kind].table, gap.start_ns):
                found = evidence.rows(self._database, kind, None if is_shared else owners, gap)
                by_owner = {None: found} if is_shared else arrow.split(found, KINDS[kind].owner)
            for owner in owners:
                self._add(Source(kind, owner), gap, by_owner.get(owner))

    def _add(self, source: Source, gap: TimeRange, rows: Any) -> None:
        held = self._held[source]
        if rows:
            times = rows[TABLES[KINDS[source.kind].table].time].to_numpy().copy()
            gpus = frozenset(pc.unique(rows["gpu"]).to_pylist() if source.kind == "ranks" else ())
            piece = _Kept(next(self._numbers), times, gpus, times.size)
            held.pieces.insert(0 if gap.start_ns < held.time.start_ns else len(held.pieces), piece)
            self._unsent[piece.number] = arrow.to_bytes(rows)
        held.time = hull([gap, held.time])

    def times(self, source: Source) -> Array:
        """Of the rows that the judge has."""
        pieces = self._held[source].pieces if source in self._held else []
        return np.concatenate([np.empty(0, np.int64), *(piece.times for piece in pieces)])

    def reaches_back_to(self, source: Source, t_ns: int) -> bool:
        return source in self._held and self._held[source].time.start_ns <= t_ns

    def gpus(self, replica: str) -> set[str]:
        held = self._held.get(Source("ranks", replica))
        return {gpu for piece in (held.pieces if held else ()) for gpu in piece.gpus if gpu}

    def hand_over(self, judged_ns: int) -> tuple[dict[Source, list[Piece]], set[int]]:
        """The pieces of what was needed since the last time, and the numbers of all that the judge is then to keep.

        `judged_ns` is the length of the job's slots together. Evidence beyond that is how far they look back.
        """
        now_s, handed = time.monotonic(), {}
        for source, span in self._needed.items():
            held, (start_ns, end_ns) = self._held[source], self._first_needed[source]
            reach_ns = max(0, end_ns - start_ns - judged_ns)
            held.reach_ns, held.used_s = max(reach_ns, REACH_KEPT * held.reach_ns), now_s
            spare_ns = round(held.reach_ns) - reach_ns
            held.narrow(TimeRange(min(span.start_ns, _on_grid(span.start_ns - spare_ns))))
            handed[source] = [
                Piece(number, int(times[0]), int(times[-1]), self._unsent.get(number))
                for number, times, *_ in held.pieces
                if times[-1] >= span.start_ns
            ]
        self._held = {source: held for source, held in self._held.items() if now_s - held.used_s < UNUSED_S}
        too_many = sum(map(self._bytes, self._held)) - MAX_KEPT_BYTES
        # Jobs come in turn, so dropping the oldest rows would drop each just before it is needed.
        for source in sorted(self._needed, key=self._bytes, reverse=True) if too_many > 0 else ():
            if too_many > 0:
                too_many -= self._bytes(source)
                del self._held[source]
        self._needed, self._first_needed, self._unsent = {}, {}, {}
        return handed, {piece.number for held in self._held.values() for piece in held.pieces}

    def _bytes(self, source: Source) -> int:
        each = REQUEST_BYTES if TABLES[KINDS[source.kind].table].row is Request else ROW_BYTES
        return each * sum(piece.size for piece in self._held[source].pieces)


def _on_grid(t_ns: int, every_ns: int = SECOND) -> int:
    """Readings are thinned by the second and running requests by the slot, so neither may be read in two parts."""
    return max(0, t_ns - (t_ns - AFTER_NS) % every_ns)
