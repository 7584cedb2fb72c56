"""The timings of a run or a range, or of an even sample of it, with what each cause cost and their form as JSON."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from laggard.diagnosis.arrays import Array, floats
from laggard.errors import LaggardError
from laggard.records.lives import Setup
from laggard.records.rows import OUTCOMES, Outcome
from laggard.reports.tail.contrast import MIN_SLOW

SIZES = ("prompt_tokens", "output_tokens", "request_bytes")
INPUT_SIZES = ("prompt_tokens", "request_bytes")  # All that the time to the first token can follow.
LATENCIES = ("ttft", "tpot", "max_gap", "e2e")
COLUMNS = ("start_ms", "outcome", *SIZES, *LATENCIES)
FORMAT, VERSION = "laggard-timings", 1
_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e18)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
_CauseName = Annotated[str, msgspec.Meta(pattern=r"\A[a-z_]{1,40}\Z")]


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
    setup: Setup = field(default_factory=dict)  # Of the engines that served them.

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


class Charged(NamedTuple):
    weight: float  # How many requests it stands for.
    latency_ms: float
    causes: Sequence[str]
    cause_ms: Sequence[float]


def cause_times(requests: list[Charged]) -> dict[str, CauseTime] | None:
    """The tail is the slowest 1%, and at least MIN_SLOW requests."""
    if not requests:
        return None
    requests = sorted(requests, key=lambda each: -each.latency_ms)
    weights = floats(each.weight for each in requests)
    slower = np.cumsum(weights) - weights
    in_tail = np.clip(max(weights.sum() / 100, MIN_SLOW) - slower, 0, weights)
    shares = np.column_stack([weights / weights.sum(), in_tail / in_tail.sum()]).tolist()
    mean_ms, tail_ms = defaultdict[str, float](float), defaultdict[str, float](float)
    for request, (of_all, of_tail) in zip(requests, shares, strict=True):
        for cause, ms in zip(request.causes, request.cause_ms, strict=True):
            mean_ms[cause] += ms * of_all
            tail_ms[cause] += ms * of_tail
    return {cause: CauseTime(round(mean_ms[cause], 3), round(tail_ms[cause], 3)) for cause in sorted(mean_ms)}


class _Packed(msgspec.Struct):
    outcomes: dict[Outcome, _Count]
    columns: dict[str, Annotated[list[_Amount | None], msgspec.Meta(max_length=IN_MEMORY.requests)]]
    gap_rows: Annotated[list[_Count], msgspec.Meta(max_length=IN_MEMORY.gaps)]
    gap_ms: list[_Amount]
    gap_times: list[Annotated[int, msgspec.Meta(ge=1, le=2**53)]]
    causes: dict[_CauseName, tuple[_Amount, _Amount]] | None
    stretches: _Count
    dropped: _Count = 0
    setup: Setup = {}


def pack(timings: Timings) -> dict[str, Any]:
    """For a baseline's file or the collector's answer: no id or tenant is in it. msgspec writes NaN as null."""
    rows, ms, times = timings.gaps
    return {
        "format": FORMAT,
        "version": VERSION,
        "outcomes": timings.outcomes,
        "columns": {name: timings.column(name).round(6).tolist() for name in COLUMNS},
        "gap_rows": rows.tolist(),
        "gap_ms": ms.round(6).tolist(),
        "gap_times": times.astype(int).tolist(),
        "causes": timings.causes,
        "stretches": timings.stretches,
        "dropped": timings.dropped,
        "setup": timings.setup,
    }


def unpack(value: Any, name: str) -> Timings:
    if not isinstance(value, dict) or value.get("format") != FORMAT:
        raise LaggardError(f"{name}: not a baseline; make one with `laggard compare --pin`")
    if value.get("version") != VERSION:
        raise LaggardError(f"{name}: written by another version of Laggard; use that version, or pin it again")
    try:
        return _checked(msgspec.convert(value, _Packed))
    except (msgspec.ValidationError, ValueError, KeyError):
        raise LaggardError(f"{name}: its timings are damaged; copy it again, or pin it again") from None


def _checked(packed: _Packed) -> Timings:
    table = np.column_stack([floats(packed.columns[name]) for name in COLUMNS])
    gaps = Values(np.array(packed.gap_rows, dtype=int), floats(packed.gap_ms), floats(packed.gap_times))
    causes = None if packed.causes is None else {name: CauseTime(*ms) for name, ms in packed.causes.items()}
    outcomes = {str(outcome): count for outcome, count in packed.outcomes.items()}
    timings = Timings(table, gaps, outcomes, causes, packed.stretches, packed.dropped, packed.setup)
    if (
        len({part.size for part in gaps}) > 1
        or gaps.row.max(initial=-1) >= len(timings)
        or timings.total < len(timings)
        or not np.isin(timings.column("outcome"), range(len(OUTCOMES))).all()
    ):
        raise ValueError
    return timings
