"""Where one request's time went, in as much order as its verdict knows."""

from collections.abc import Sequence
from typing import Literal

from laggard.records.answers.request import GapsBySize, GapsInTime, Stretch
from laggard.records.latency import gaps_ns
from laggard.records.rows import Request, Verdict
from laggard.records.sketch import quantiles_ns
from laggard.records.verdicts import OWN

MAX_GAPS = 600


def stretches(request: Request, verdict: Verdict) -> list[Stretch]:
    """Up to the first token, the longest gap and the rest, each with its `spans` in ms and its `parts` by cause.

    The rest lies on both sides of the gap, and is one stretch because the verdict does not say how its parts divide.
    """
    left = dict(zip(verdict.causes, verdict.cause_ms, strict=True))
    found, rest = [], [0.0, verdict.latency_ms]

    def take(name: str, start_ms: float, end_ms: float, cause_ms: Sequence[float]) -> None:
        parts = dict(zip(verdict.causes, cause_ms, strict=True))
        found.append(_stretch(name, [(start_ms, end_ms)], parts))
        left.update({cause: max(0.0, left[cause] - ms) for cause, ms in parts.items()})

    if verdict.ttft_ms:
        take("ttft", 0, verdict.ttft_ms, verdict.cause_ttft_ms)
        rest[0] = verdict.ttft_ms
    if request.max_gap_end_ns and verdict.max_gap_ms:
        end_ms = (request.max_gap_end_ns - request.start_ns) / 1e6
        start_ms = end_ms - verdict.max_gap_ms
        if rest[0] - 1e-3 <= start_ms and end_ms <= rest[1]:
            take("max_gap", start_ms, end_ms, verdict.cause_gap_ms)
            rest[1:1] = [start_ms, end_ms]
    if spans := [(start, end) for start, end in zip(rest[::2], rest[1::2], strict=True) if end - start > 1e-3]:
        found.append(_stretch("rest" if found else "e2e", spans, left))
    return found


def _stretch(name: str, spans: list[tuple[float, float]], parts: dict[str, float]) -> Stretch:
    ms, caused_ms = sum(end - start for start, end in spans), sum(parts.values())
    # Each figure is judged by itself, so what the others leave of the whole may be a little more than the rest.
    fits = min(1.0, ms / caused_ms) if caused_ms else 1.0
    parts = {OWN: ms - caused_ms * fits} | {cause: part * fits for cause, part in parts.items()}
    shown = {cause: round(part, 3) for cause, part in parts.items() if part >= 1e-3}
    return {"stretch": name, "spans": spans, "ms": ms, "parts": shown}


def gaps_in_time(request: Request, token_ns: Sequence[int], source: Literal["trace", "steps"]) -> GapsInTime:
    """Each gap, at the moment it ended. Of many, the longest of every few in a row."""
    gaps = list(zip(gaps_ns(token_ns), token_ns[1:], strict=True))
    every = -(-len(gaps) // MAX_GAPS)
    shown = [max(gaps[first : first + every]) for first in range(0, len(gaps), every)]
    return {
        "source": source,
        "longest_of": every,
        "at_ms": [(t_ns - request.start_ns) / 1e6 for _, t_ns in shown],
        "gap_ms": [gap / 1e6 for gap, _ in shown],
    }


def gaps_by_size(request: Request) -> GapsBySize | None:
    """From its sketch, which keeps no order."""
    if not request.gap_bins:
        return None
    sizes = [quantiles_ns({key: 1}, [0])[0] / 1e6 for key in request.gap_bins]
    return {"source": "sketch", "gap_ms": sizes, "counts": request.gap_counts}


def median_gap_ms(request: Request) -> float | None:
    bins = dict(zip(request.gap_bins, request.gap_counts, strict=True))
    return quantiles_ns(bins, [0.5])[0] / 1e6 if bins else None
