"""The timings of a run or a range, or of an even sample of it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.records.rows import OUTCOMES

SIZES = ("prompt_tokens", "output_tokens", "request_bytes")
INPUT_SIZES = ("prompt_tokens", "request_bytes")  # All that the time to the first token can follow.
LATENCIES = ("ttft", "tpot", "max_gap", "e2e")
COLUMNS = ("start_ms", "outcome", *SIZES, *LATENCIES)


class Limits(NamedTuple):
    requests: int
    gaps: int


IN_MEMORY = Limits(200_000, 1_000_000)
PORTABLE = Limits(50_000, 250_000)  # In a baseline, or an answer of the collector.
QUICK = Limits(20_000, 100_000)  # For a page.


class Values(NamedTuple):
    """One metric. `ms[i]` was measured `times[i]` times in the request of row `row[i]`."""

    row: Array
    ms: Array
    times: Array


class CauseTime(NamedTuple):
    mean_ms: float  # For each request.
    tail_ms: float  # For each of the slowest.


@dataclass
class Timings:
    # A row for each request and a column for each of COLUMNS. NaN was not measured: so is every latency of a request
    # that did not complete, and every start in a file without times. `outcome` is a place in OUTCOMES.
    table: Array
    gaps: Values
    outcomes: dict[str, int]  # Of all requests, sampled or not.
    causes: dict[str, CauseTime] | None = None
    stretches: int = 0  # The sample comes from this many runs of requests, and saw nothing between them.
    dropped: int = 0  # Requests whose records Laggard lost.

    def __len__(self) -> int:
        return len(self.table)

    @property
    def total(self) -> int:
        return sum(self.outcomes.values())

    def column(self, name: str) -> Array:
        return self.table[:, COLUMNS.index(name)]

    def ended(self, outcome: str) -> Array:
        return np.asarray(self.column("outcome") == OUTCOMES.index(outcome))

    def values(self, metric: str) -> Values:
        if metric == "itl":
            return self.gaps
        rows = np.flatnonzero(~np.isnan(self.column(metric)))
        return Values(rows, self.column(metric)[rows], np.ones(rows.size))

    def sample_note(self) -> str:
        if len(self) < self.total:
            sample = f"an even sample of {len(self):,} of {self.total:,} requests"
            apart = f", from {self.stretches} stretches; a short incident may fall between them"
            return sample + apart if self.stretches else sample
        with_gaps, kept = np.count_nonzero(self.column("max_gap") >= 0), np.unique(self.gaps.row).size
        return f"the gaps (ITL) of {kept:,} of {with_gaps:,} requests" if 0 < kept < with_gaps else ""


def gaps_of(rows: list[int], ms: list[Array], counts: list[Array]) -> Values:
    """From the gaps of each of those rows."""
    lengths = np.array([len(each) for each in ms], dtype=int)
    return Values(
        np.repeat(np.array(rows, dtype=int), lengths), *(np.concatenate([[], *each]) for each in (ms, counts))
    )
