"""The recorded requests as columns, and the latencies that they had, or would have."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.records.latency import handed_over_ns, measure
from laggard.records.rows import Request
from laggard.records.shapes import shape_name, shape_of
from laggard.records.sketch import GAMMA, bin_ms

MAX_TOKENS = 10**7  # Of a prompt or an output. A row with more is taken to be wrong.
MAX_SEQUENCES = 64
STEPS_FOR_A_REQUEST = 4
# All that is read of a request.
FIELDS = (
    "id, start_ns, end_ns, outcome, observer, clock, finish_reason, replica, model, route, tenant, engine_ids, "
    "prompt_tokens, output_tokens, cached_tokens, max_tokens, accepted_tokens, arrival_ns, submitted_ns, queued_ns, "
    "first_scheduled_ns, first_token_ns, last_token_ns, first_chunk_ns, max_gap_ns, gap_bins, gap_counts, "
    "prefill_start_ns"
)


class Kind(NamedTuple):
    """What an objective may select requests by."""

    model: str
    replica: str
    route: str
    tenant: str
    shape: str


@dataclass(frozen=True)
class Gaps:
    """A request has the gaps `ms[first:stop]` of each of its spans, each as many times as `counts` says."""

    ms: Array
    counts: Array
    row: Array
    first: Array
    stop: Array

    def weighted(self, weights: Array) -> Array:
        """How often each gap counts, given each request's weight."""
        own, size = weights[self.row], self.ms.size + 1
        sharing = np.cumsum(np.bincount(self.first, own, size) - np.bincount(self.stop, own, size))[:-1]
        return np.asarray(np.rint(sharing) * self.counts)

    @classmethod
    def joined(cls, parts: Sequence[tuple["Gaps", Array]]) -> "Gaps":
        """Each part comes with the new number of each of its rows, or -1 for one that is left out."""
        before = np.cumsum([0, *(gaps.ms.size for gaps, _ in parts)])
        columns = []
        for (gaps, rows), offset in zip(parts, before.tolist(), strict=False):
            kept = rows[gaps.row] >= 0
            spans = rows[gaps.row[kept]], gaps.first[kept] + offset, gaps.stop[kept] + offset
            columns.append((gaps.ms, gaps.counts, *spans))
        return cls(*map(np.concatenate, zip(*columns, strict=True)))


@dataclass(frozen=True)
class Latencies:
    by_request: dict[str, Array]  # For each main latency but ITL. NaN where a request has none.
    gaps: Gaps

    def values(self, metric: str, weights: Array) -> tuple[Array, Array]:
        """The values, and how many times each counts. `weights` are whole numbers."""
        ms, counts = (
            (self.gaps.ms, self.gaps.weighted(weights)) if metric == "itl" else (self.by_request[metric], weights)
        )
        counted = (counts > 0) & ~np.isnan(ms)
        return ms[counted], counts[counted]


@dataclass(frozen=True)
class Traffic:
    """Times count from an origin. NaN is a mark that was not recorded."""

    kind: Array  # A place in a list of `Kind`.
    completed: Array
    prompt: Array
    output: Array
    allowed: Array
    cached: Array
    drafts_kept: Array
    sequences: Array
    start: Array
    handed: Array  # To the scheduler.
    scheduled: Array
    first_token: Array  # This and the next are the engine's, or else the observer's.
    last_token: Array
    end: Array
    ttft: Array
    tpot: Array
    max_gap: Array

    def __len__(self) -> int:
        return self.kind.size

    def take(self, rows: Array) -> "Traffic":
        return Traffic(*(getattr(self, field.name)[rows] for field in fields(self)))

    def moved(self, by_ms: Array | float) -> "Traffic":
        marks = ("start", "handed", "scheduled", "first_token", "last_token", "end")
        return replace(self, **{name: getattr(self, name) + by_ms for name in marks})

    def effort(self, replica: Array) -> Array:
        """For each request, about how many steps' time it adds to a replay. They are in the order of their starts."""
        alone = np.zeros(len(self))
        for place in np.unique(replica).tolist():
            start, end = self.start[own := replica == place], self.end[own]
            busy_until = np.maximum.accumulate(np.append(-np.inf, end[:-1]))
            alone[own] = np.clip((end - busy_until) / np.maximum(end - start, 1e-3), 0, 1)
        return np.asarray(STEPS_FOR_A_REQUEST + alone * self.output)

    def measured(self, gaps: Gaps) -> Latencies:
        return Latencies(
            {"ttft": self.ttft, "tpot": self.tpot, "max_gap": self.max_gap, "e2e": self.end - self.start}, gaps
        )

    @classmethod
    def joined(cls, parts: Sequence["Traffic"]) -> "Traffic":
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))


def can_be_replayed(request: Request) -> bool:
    """One that ended before its first token is left out, since how much work it made is not known."""
    sizes = request.prompt_tokens, request.output_tokens
    if request.clock == "none" or sizes[0] is None or not 0 < sizes[0] < MAX_TOKENS:
        return False
    return 0 < (sizes[1] or 0) < MAX_TOKENS or (request.outcome == "completed" and sizes[1] == 0)


def columns_of(requests: Sequence[Request], origin_ns: int, kinds: dict[Kind, int]) -> tuple[Traffic, Gaps]:
    """Adds each new kind of request to `kinds`."""
    numbers, times, latencies = [], [], []
    for each in requests:
        kind = Kind(each.model, each.replica, each.route, each.tenant, shape_name(shape_of(each)))
        prompt, output = each.prompt_tokens or 1, each.output_tokens or 1
        cached, kept = min(each.cached_tokens or 0, prompt - 1), min(each.accepted_tokens or 0, output - 1)
        sizes = prompt, output, min(max(each.max_tokens or MAX_TOKENS, output), MAX_TOKENS), cached, kept
        sequences = min(len(each.sequences), output - kept, MAX_SEQUENCES)
        numbers.append((kinds.setdefault(kind, len(kinds)), each.outcome == "completed", *sizes, sequences))
        first, last = each.first_token_ns or each.first_chunk_ns, each.last_token_ns or each.end_ns
        marks = each.start_ns, handed_over_ns(each) or each.start_ns, each.first_scheduled_ns, first, last, each.end_ns
        times.append([None if t_ns is None else t_ns - origin_ns for t_ns in marks])
        measured = measure(each)
        latencies.append((measured["ttft"], measured["tpot"], measured["max_gap"]))
    traffic = Traffic(
        *np.array(numbers, dtype=np.int64).T,
        *(np.array(times, dtype=float).T / 1e6),
        *np.array(latencies, dtype=float).T,
    )
    bins = np.array([key for each in requests for key in each.gap_bins], dtype=np.int32)
    counts = np.array([count for each in requests for count in each.gap_counts], dtype=np.int32)
    lengths = np.array([len(each.gap_bins) for each in requests])
    stop = np.cumsum(lengths)
    ms = (bin_ms(1) * GAMMA ** (bins - 1.0) * (bins > 0)).astype(np.float32)
    return traffic, Gaps(ms, counts, np.arange(stop.size), stop - lengths, stop)
