"""Samples the requests of a range, in time order."""

from collections.abc import Iterator, Sequence
from typing import Any

from laggard.records.rows import OUTCOMES
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.store import estimators
from laggard.store.conditions import at_ends
from laggard.store.database import Database
from laggard.store.read import Rows, chosen

SCANNED_ROWS = 300_000  # Of more than these, only STRETCHES evenly spaced runs of requests are read.
STRETCHES = 64
GAPS_EVERY = 4  # Sketches are wide, so they come from only some of the stretches.
_LOTS = 2**53
_LOT = f"cityHash64(start_ns, end_ns) % {_LOTS}"


class Sampler:
    """Each request has a lot, the same in every query, and a sample is those with the lowest."""

    def __init__(self, database: Database, time: TimeRange, selection: Selection) -> None:
        self._database = database
        self._requests = chosen("requests", time, selection)
        counts = self._requests.query(database, "outcome, count()", "GROUP BY outcome ORDER BY outcome")
        self.outcomes: dict[str, int] = dict(counts)
        self._total = sum(self.outcomes.values())
        self.stretches = self._find_stretches() if self._total > SCANNED_ROWS else []

    def requests(self, sizes: Sequence[str], latencies: Sequence[str], most: int) -> list[list[Any]]:
        """Columns: lot, end, start in ms, the outcome's place in OUTCOMES, the sizes and the latencies."""
        columns = [
            *(_LOT, "end_ns", "if(clock = 'none', NULL, start_ns / 1e6)"),
            f"indexOf({list(OUTCOMES)}, toString(outcome)) - 1",
            *sizes,
            *(f"if(outcome = 'completed', {name}_ms, NULL)" for name in latencies),
        ]
        # Without a clock, the ends keep the file's neighbours. By start, a stretch would open with its slowest.
        first = "end_ns" if self.stretches else "if(clock = 'none', end_ns, start_ns)"
        order = f"ORDER BY {first}, {_LOT} LIMIT {2 * most}"
        rows = self._sampled(self.stretches, most).query(self._database, ", ".join(columns), order)
        return [list(column) for column in zip(*rows, strict=True)] or [[] for _ in columns]

    def gaps(self, most: int) -> list[tuple[int, list[int], list[int]]]:
        """The lot and the sketch of completed requests, lowest lot first."""
        sampled = self._sampled(self.stretches[::GAPS_EVERY], most).completed().only("max_gap_ms IS NOT NULL")
        return sampled.query(self._database, f"{_LOT} AS lot, gap_bins, gap_counts", f"ORDER BY lot LIMIT {2 * most}")

    def _find_stretches(self) -> list[tuple[int, int]]:
        """Spaced by requests and not by time, so that idle hours take none."""
        half = SCANNED_ROWS / self._total / 2
        levels = [(n + 0.5 + side) / STRETCHES for n in range(STRETCHES) for side in (-half, half)]
        percentiles = estimators.several(levels, "end_ns", SCANNED_ROWS)
        found = self._sampled([], SCANNED_ROWS).column(self._database, percentiles, "HAVING count() > 0")
        return [(int(first), int(last)) for edges in found for first, last in zip(edges[::2], edges[1::2], strict=True)]

    def _sampled(self, stretches: list[tuple[int, int]], most: int) -> Rows:
        rows = SCANNED_ROWS * len(stretches) / STRETCHES if stretches else self._total
        inside = " OR ".join(f"end_ns BETWEEN {first} AND {last}" for first, last in stretches) or "1"
        return self._requests.only(inside).only(f"{_LOT} < {round(_LOTS * most / max(rows, most))}")


def charges(database: Database, ends_ns: list[int]) -> Iterator[tuple[int, float, list[str], list[float]]]:
    """The end, latency, causes and their times in the verdicts on the requests that ended then."""
    once = "ORDER BY end_ns, latency_ms LIMIT 1 BY end_ns, latency_ms"
    for ends in at_ends(ends_ns):
        yield from Rows("verdicts", ends).completed().query(database, "end_ns, latency_ms, causes, cause_ms", once)
