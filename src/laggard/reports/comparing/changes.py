"""Judges the change of each percentile, and of the share of requests that did not complete."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from laggard.records.answers.changes import Curves, OutcomeChange, Percentile, PercentileChange, Verdict
from laggard.records.latency import MAIN_LATENCIES
from laggard.records.summary import LEVELS
from laggard.reports.comparing.intervals import Spread, change, relative_change, share
from laggard.reports.comparing.mix import Mix
from laggard.reports.figures import enough_for
from laggard.reports.timings.table import Timings

CONFIDENCE = 0.95  # That all the intervals hold at once.
TRIVIAL = 0.05
MIN_REQUESTS = 10
FAR_TAIL = "p99.9"  # Listed only once it is settled, or hardly any comparison would come out as `unchanged`.
_CURVE = [round(1 - 0.99 * 10 ** (-step / 16), 6) for step in range(49)]  # Even on a scale of nines, to P99.9.


class Changes(NamedTuple):
    rows: list[PercentileChange]
    too_few: list[Percentile]
    one_sided: list[str]  # The metrics that only one side has.
    distributions: dict[str, Curves]
    z: float

    @property
    def directions(self) -> set[Verdict]:
        return {row["verdict"] for row in self.rows} & {"better", "worse"}


def percentile_changes(before: Timings, after: Timings, mix: Mix, metrics: Sequence[str] = MAIN_LATENCIES) -> Changes:
    values = {metric: (before.values(metric), after.values(metric)) for metric in metrics}
    one_sided = [metric for metric, (one, other) in values.items() if bool(one.ms.size) != bool(other.ms.size)]
    values = {metric: pair for metric, pair in values.items() if all(each.ms.size for each in pair)}
    spreads = {metric: list(map(Spread, pair, mix.weights)) for metric, pair in values.items()}
    wanted = [(metric, name) for metric in spreads for name in LEVELS]
    supported = [(metric, name) for metric, name in wanted if _supports(spreads[metric], LEVELS[name])]
    z = NormalDist().inv_cdf(1 - (1 - CONFIDENCE) / 2 / (len(supported) + 1))  # The one more is for failures.
    counts = len(before), len(after)
    rows = [_judged(metric, name, spreads[metric], z, counts) for metric, name in supported]
    rows = [row for row in rows if row["percentile"] != FAR_TAIL or row["verdict"] != "inconclusive"]
    if mix.reweighted:
        for metric, pair in values.items():
            plain = list(map(Spread, pair, mix.as_measured().weights))
            for row in (row for row in rows if row["metric"] == metric):
                before_ms, after_ms = (round(each.ranked.at([LEVELS[row["percentile"]]])[0], 7) for each in plain)
                row["as_measured"] = {"before_ms": before_ms, "after_ms": after_ms}
    listed = {(row["metric"], row["percentile"]) for row in rows}
    too_few = [Percentile(metric=metric, percentile=name) for metric, name in wanted if (metric, name) not in listed]
    curves = {metric: _curves(pair) for metric, pair in spreads.items() if (metric, "p50") in listed}
    return Changes(rows, too_few, one_sided, curves, z)


def _supports(pair: list[Spread], level: float) -> bool:
    return all(each.count >= enough_for(level) and each.requests >= MIN_REQUESTS for each in pair)


def _judged(metric: str, name: str, pair: list[Spread], z: float, counts: tuple[int, int]) -> PercentileChange:
    before, after = (each.percentile(LEVELS[name], z) for each in pair)
    (low, high), relative = change(before, after), relative_change(before, after)
    moved, trivial = after.value - before.value, TRIVIAL * before.value
    verdict, needed = _direction(moved, low, high, trivial), None
    if not verdict and -trivial <= low and high <= trivial and max(map(abs, relative or [0])) <= TRIVIAL:
        verdict = "unchanged"
    elif not verdict:
        # An interval narrows with the root of the count. Twice that count leaves room for the figures to move.
        too_wide = (high - low) / 2 / (max(abs(moved), trivial) or high - low)
        times = 2 * min(too_wide, 1e6) ** 2  # A percentile near 0 would overflow.
        verdict, needed = "inconclusive", _rounded_up(max(times, 2) * 2 / (1 / counts[0] + 1 / counts[1]))
    return {
        "metric": metric,
        "percentile": name,
        "before_ms": round(before.value, 7),
        "after_ms": round(after.value, 7),
        "change_interval_ms": [round(low, 7), round(high, 7)],
        "change": round(moved / before.value, 4) if relative else None,
        "change_interval": [round(end, 4) for end in relative] if relative else None,
        "verdict": verdict,
        "independent": [round(each.independent) for each in (before, after)],
        "requests_needed": needed,
    }


def _direction(moved: float, low: float, high: float, trivial: float) -> Verdict | None:
    if low > 0 and moved > trivial:
        return "worse"
    return "better" if high < 0 and moved < -trivial else None


def _rounded_up(count: float) -> int:
    """To two significant digits."""
    step = int(10 ** max(0, math.floor(math.log10(count)) - 1))
    return math.ceil(count / step) * step


def _curves(pair: list[Spread]) -> Curves:
    levels = [level for level in _CURVE if all((1 - level) * each.count >= 1 for each in pair)]
    before_ms, after_ms = (np.round(each.ranked.at(levels), 4).tolist() for each in pair)
    return {"levels": levels, "before_ms": before_ms, "after_ms": after_ms}


def outcome_change(before: Timings, after: Timings, outcome: str, z: float) -> OutcomeChange:
    if not (len(before) and len(after)):
        return {"before_share": None, "after_share": None, "change_interval": None, "verdict": "inconclusive"}

    def judged(bursts: bool) -> tuple[Verdict | None, list[float]]:
        one, other = (share(side.ended(outcome), z, bursts) for side in (before, after))
        low, high = change(one, other)
        return _direction(other.value - one.value, low, high, TRIVIAL * one.value), [round(low, 6), round(high, 6)]

    direction, interval = judged(bursts=True)
    if_independent, _ = judged(bursts=False)
    return {
        "before_share": before.outcomes.get(outcome, 0) / before.total,
        "after_share": after.outcomes.get(outcome, 0) / after.total,
        "change_interval": interval,
        "verdict": direction or ("suspect" if if_independent == "worse" else "inconclusive"),
    }


def rise_in_share(found: OutcomeChange) -> float:
    return (found["after_share"] or 0) - (found["before_share"] or 0)
