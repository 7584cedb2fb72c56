"""With prefill and decode apart: in which pool the slowest requests lose more time than the others."""

from collections.abc import Mapping

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.diagnosis.causes import BY_NAME, kv_transfer, router
from laggard.records.answers.legs import Place, PlaceTime, Pools
from laggard.records.rows import BLOCKS, Verdict
from laggard.records.verdicts import DIVIDED
from laggard.reports.tail.metric import Metric
from laggard.runtime.units import duration

PLACES: dict[Place, str] = {
    "prefill": "The prefill pool",
    "router": "The router",
    "transfer": "The KV transfer",
    "decode": "The decode pool",
}
_TAILS = {"e2e": "the tail", "ttft": "the tail of TTFT"}
HAS_A_TAIL = 1.5  # The slowest requests' mean over the others'.
MOST = 0.6  # Of what the slowest lose beyond the others.
MIN_SHARE = 0.25  # Of their extra time. With less they are just the largest, and no replica would help.


def pools_of(metrics: Mapping[str, Metric]) -> dict[str, Pools]:
    """By latency, where most of its tail are calls with legs."""
    found = {}
    for name, metric in ((name, metrics[name]) for name in _TAILS if name in metrics):
        weights = metric.weights * [each.prefill_ms is not None for each in metric.verdicts] * np.isfinite(metric.ms)
        tail, others = weights * metric.in_tail, weights * ~metric.in_tail
        if others.any() and 2 * tail.sum() > (metric.weights * metric.in_tail).sum():
            times = np.array([_by_place(verdict, name) for verdict in metric.verdicts])
            found[name] = _compared(np.average(times, axis=0, weights=tail), np.average(times, axis=0, weights=others))
    return found


def _compared(tail_ms: Array, others_ms: Array) -> Pools:
    more_ms = np.maximum(tail_ms - others_ms, 0)
    shares = more_ms / (more_ms.sum() or 1)
    has_a_tail = tail_ms.sum() >= HAS_A_TAIL * others_ms.sum()
    places = {
        place: PlaceTime(tail_ms=round(slow, 3), others_ms=round(usual, 3), share=round(share, 4))
        for place, slow, usual, share in zip(
            PLACES, tail_ms.tolist(), others_ms.tolist(), shares.tolist(), strict=False
        )
    }
    least = max(MIN_SHARE, MOST * sum(each["share"] for each in places.values()))
    most = (place for place in places if has_a_tail and places[place]["share"] >= least)
    return {"makes_the_tail": next(most, None), "places": places}


def _by_place(verdict: Verdict, metric: str) -> list[float]:
    """What it lost in each of PLACES, and then the rest of its time."""
    total_ms, parts = (getattr(verdict, name) for name in DIVIDED[metric])
    lost = dict.fromkeys(PLACES, 0.0)
    subjects, on_prefill = iter(verdict.cause_subject), iter(verdict.cause_prefill_ms)
    for cause, ms in zip(verdict.causes, parts, strict=True):
        subject, prefill_ms = next(subjects, ""), min(ms, next(on_prefill, 0.0))
        if cause == router.CAUSE.name:
            lost["router"] += ms
        elif cause == kv_transfer.CAUSE.name:
            lost["decode" if subject in (BLOCKS, kv_transfer.NEXT_STEP) else "transfer"] += ms
        elif cause not in BY_NAME or BY_NAME[cause].acts_on not in ("retry", "delivery"):
            lost["prefill"] += prefill_ms
            lost["decode"] += ms - prefill_ms
    return [*lost.values(), (total_ms or 0) - sum(lost.values())]


def pools_sentence(pools: Mapping[str, Pools]) -> str:
    """Of TTFT too, if another place makes its tail."""
    sentences: dict[Place, str] = {}
    for name, each in pools.items():
        if (place := each["makes_the_tail"]) and place not in sentences:
            slow, usual = duration(each["places"][place]["tail_ms"]), duration(each["places"][place]["others_ms"])
            sentences[place] = f"{PLACES[place]} makes {_TAILS[name]}: the slowest lost {slow} there, the rest {usual}."
    return " ".join(sentences.values())
