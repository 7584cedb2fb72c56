"""Judges the change of each percentile, and of the share of requests that did not complete."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from laggard.records import Json
from laggard.records.summary import LEVELS
from laggard.reports.comparing.intervals import Spread, change, relative_change, share
from laggard.reports.comparing.mix import Mix
from laggard.reports.figures import enough_for
from laggard.reports.timings.table import Timings

COMPARED = ("ttft", "itl", "tpot", "max_gap", "e2e")
CONFIDENCE = 0.95  # That all the intervals hold at once.
TRIVIAL = 0.05
MIN_REQUESTS = 10
FAR_TAIL = "p99.9"  # It is listed only where it is settled: waiting for it would keep nearly all from `unchanged`.
_CURVE = [round(1 - 0.99 * 10 ** (-step / 16), 6) for step in range(49)]  # Even on a scale of nines, to P99.9.


class Changes(NamedTuple):
    rows: list[Json]
    too_few: list[Json]  # The percentiles that were measured on both sides and cannot be compared.
    one_sided: list[str]  # The metrics that only one side has.
    distributions: Json
    z: float

    @property
    def directions(self) -> set[str]:
        return {row["verdict"] for row in self.rows} & {"better", "worse"}


def percentile_changes(before: Timings, after: Timings, mix: Mix, metrics: Sequence[str] = COMPARED) -> Changes:
    values = {metric: (before.values(metric), after.values(metric)) for metric in metrics}
    one_sided = [metric for metric, (one, other) in values.items() if bool(one.ms.size) != bool(other.ms.size)]
    values = {metric: pair for metric, pair in values.items() if all(each.ms.size for each in pair)}
    spreads = {metric: list(map(Spread, pair, mix.weights)) for metric, pair in values.items()}
    wanted = [(metric, name) for metric in spreads for name in LEVELS]
    supported = [(metric, name) for metric, name in wanted if _supports(spreads[metric], LEVELS[name])]
    z = NormalDist().inv_cdf(1 - (1 - CONFIDENCE) / 2 / (len(supported) + 1))  # The one more is for failures.
    counts = len(before), len(after)
    rows = [{"metric": m, "percentile": name, **_judged(spreads[m], LEVELS[name], z, counts)} for m, name in supported]
    rows = [row for row in rows if row["percentile"] != FAR_TAIL or row["verdict"] != "inconclusive"]
    for metric, pair in values.items() if mix.reweighted else ():
        plain = list(map(Spread, pair, mix.as_measured().weights))
        for row in (row for row in rows if row["metric"] == metric):
            before_ms, after_ms = (round(each.at([LEVELS[row["percentile"]]])[0], 7) for each in plain)
            row["as_measured"] = {"before_ms": before_ms, "after_ms": after_ms}
    listed = {(row["metric"], row["percentile"]) for row in rows}
    too_few = [{"metric": metric, "percentile": name} for metric, name in wanted if (metric, name) not in listed]
    curves = {metric: _curves(pair) for metric, pair in spreads.items() if (metric, "p50") in listed}
    return Changes(rows, too_few, one_sided, curves, z)


def _supports(pair: list[Spread], level: float) -> bool:
    return all(each.count >= enough_for(level) and each.requests >= MIN_REQUESTS for each in pair)


def _judged(pair: list[Spread], level: float, z: float, counts: tuple[int, int]) -> Json:
    before, after = (each.percentile(level, z) for each in pair)
    (low, high), relative = change(before, after), relative_change(before, after)
    moved, trivial = after.value - before.value, TRIVIAL * before.value
    verdict, needed = _direction(moved, low, high, trivial), None
    if not verdict and -trivial <= low and high <= trivial and max(map(abs, relative or [0])) <= TRIVIAL:
        verdict = "unchanged"
    elif not verdict:
        # An interval narrows with the root of the count. Twice that count leaves room for the figures to move.
        times = 2 * ((high - low) / 2 / (max(abs(moved), trivial) or high - low)) ** 2
        verdict, needed = "inconclusive", _rounded_up(max(times, 2) * 2 / (1 / counts[0] + 1 / counts[1]))
    return {
        "before_ms": round(before.value, 7),
        "after_ms": round(after.value, 7),
        "change_interval_ms": [round(low, 7), round(high, 7)],
        "change": round(moved / before.value, 4) if relative else None,
        "change_interval": [round(end, 4) for end in relative] if relative else None,
        "verdict": verdict,
        "independent": [round(each.independent) for each in (before, after)],
        "requests_needed": needed,
    }


def _direction(moved: float, low: float, high: float, trivial: float) -> str:
    return "worse" if low > 0 and moved > trivial else "better" if high < 0 and moved < -trivial else ""


def _rounded_up(count: float) -> int:
    """To two figures."""
    step = int(10 ** max(0, math.floor(math.log10(count)) - 1))
    return math.ceil(count / step) * step


def _curves(pair: list[Spread]) -> Json:
    levels = [level for level in _CURVE if all((1 - level) * each.count >= 1 for each in pair)]
    before_ms, after_ms = (np.round(each.at(levels), 4).tolist() for each in pair)
    return {"levels": levels, "before_ms": before_ms, "after_ms": after_ms}


def outcome_change(before: Timings, after: Timings, outcome: str, z: float) -> Json:
    """`suspect` is a rise that is beyond chance only if bursts are ignored, such as one short outage."""
    found: Json = {"before_share": None, "after_share": None, "change_interval": None, "verdict": "inconclusive"}
    if not (len(before) and len(after)):
        return found
    directions = []
    for bursts in (False, True):
        one, other = (share(side.ended(outcome), z, bursts) for side in (before, after))
        low, high = change(one, other)
        directions.append(_direction(other.value - one.value, low, high, TRIVIAL * one.value))
    return {
        "before_share": before.outcomes.get(outcome, 0) / before.total,
        "after_share": after.outcomes.get(outcome, 0) / after.total,
        "change_interval": [round(low, 6), round(high, 6)],
        "verdict": directions[1] or ("suspect" if directions[0] == "worse" else "inconclusive"),
    }
