"""One latency of the judged requests: its tail, what has no verdict, and what P99 would be without a cause."""

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from laggard.diagnosis.arrays import Array, floats
from laggard.diagnosis.causes import BY_NAME
from laggard.records.answers.report import Judged
from laggard.records.rows import Verdict
from laggard.records.summary import LEVELS, Distribution, Latency
from laggard.records.verdicts import DIVIDED, UNEXPLAINED
from laggard.reports.figures import quantiles

TAIL = LEVELS["p99"]
SAME_MS = 1e-6  # The clock's own step.
NOISE_Z = 3  # A sample of verdicts may fall short by this many standard errors with none missing.
# The share of its latency from which a request counts as hit. Some load is always there, so that takes more.
HIT_FROM = {"fault": 0.05, "load": 0.25}
MIN_SPARED = 0.25  # Of the requests.
MAX_DOUBT = 0.1  # How far the requests without a verdict may be able to move an estimate.


class Coverage:
    """How many requests have no verdict, and how slow they are, from one latency's percentiles of all requests.

    Each percentile says how many requests are at least that slow. Those that the verdicts do not account for have none.
    `ms` and `weights` are the verdicts'. Without `of_all`, they stand for every request.
    """

    def __init__(self, ms: Array, weights: Array, of_all: Distribution | None) -> None:
        slowest_first = np.argsort(-ms, kind="stable")
        self._ms, self._weights = ms[slowest_first], weights[slowest_first]
        judged = round(float(weights.sum()))
        self._count = max(judged, of_all.count if of_all else 0)
        self.unjudged = self._count - judged
        self._percentiles: dict[float, float] = {}
        if of_all and self.unjudged:
            self._percentiles = dict(zip(LEVELS.values(), of_all.percentiles_ms, strict=True)) | {1: of_all.max_ms}
        self._missing, self._missing_ms = self._missing_from_tail()
        judged_in_tail = min(judged, self._at_or_above(TAIL) - self._missing)
        self.tail_from_ms = self._nth_slowest(judged_in_tail) - SAME_MS if judged_in_tail > 0 else math.inf

    @property
    def p99_of_all(self) -> float | None:
        """None when every request has a verdict, since the verdicts then give it."""
        return self._percentiles.get(TAIL)

    def of_tail(self) -> Judged:
        in_tail = self._ms >= self.tail_from_ms
        judged, judged_ms = round(float(self._weights[in_tail].sum())), float((self._ms * self._weights)[in_tail].sum())
        share = judged / (judged + self._missing)
        if self._missing_ms:
            share = min(share, judged_ms / (judged_ms + self._missing_ms))
        return {"requests": judged + self._missing, "unjudged": self._missing, "share": round(share, 4)}

    def slowest_possible(self) -> tuple[Array, Array]:
        """Times and counts that put the requests without a verdict as high as the percentiles allow."""
        ms, counts, placed = [], [], 0
        levels = sorted(self._percentiles, reverse=True)
        for upper, lower in zip(levels, [*levels[1:], None], strict=False):
            above = self.unjudged
            if lower is not None:
                room = self._count - 1 - math.floor(self._position(lower))
                above = min(above, room - round(self._judged_from(self._percentiles[lower] + SAME_MS)))
            if above > placed:
                ms.append(self._percentiles[upper])
                counts.append(above - placed)
                placed = above
        return np.array(ms, dtype=float), np.array(counts, dtype=float)

    def _missing_from_tail(self) -> tuple[int, float]:
        """How many of the tail's requests surely have no verdict, and the least time that they took together."""
        missing, missing_ms = 0, 0.0
        for level in sorted((level for level in self._percentiles if level >= TAIL), reverse=True):
            expected, from_ms = self._at_or_above(level), self._percentiles[level]
            judged = round(self._judged_from(from_ms - SAME_MS))
            short = min(self.unjudged, expected - judged)
            # With no verdict at all above P99, quicker requests must not stand in, whatever the reason.
            noise = 0 if level == TAIL and not judged else NOISE_Z * self._sampling_error(expected)
            if short > max(missing, noise):
                missing, missing_ms = short, missing_ms + (short - missing) * from_ms
        return missing, missing_ms

    def _sampling_error(self, requests: int) -> float:
        """Of the count of the slowest `requests`, by the weights that their verdicts have."""
        slowest = self._weights[: np.searchsorted(np.cumsum(self._weights), requests) + 1]
        return math.sqrt(requests * (np.average(slowest, weights=slowest) - 1)) if slowest.size else 0.0

    def _position(self, level: float) -> float:
        return round(level * (self._count - 1), 6)

    def _at_or_above(self, level: float) -> int:
        return self._count - math.ceil(self._position(level)) if self._count else 0

    def _judged_from(self, ms: float) -> float:
        return float(self._weights[self._ms >= ms].sum())

    def _nth_slowest(self, n: int) -> float:
        return float(self._ms[np.searchsorted(np.cumsum(self._weights), n)])


class Metric:
    """One figure of every judged request, and each cause's part of it. The tail is cut at the P99 of all requests."""

    def __init__(self, verdicts: list[Verdict], weights: Array, name: str, of_all: Distribution | None) -> None:
        total, parts = DIVIDED[name]
        self.ms = floats(getattr(verdict, total) for verdict in verdicts)
        self.verdicts, self.weights, self.known = verdicts, weights, ~np.isnan(self.ms)
        self.parts: defaultdict[str, Array] = defaultdict(lambda: np.zeros(len(verdicts)))
        for index, verdict in enumerate(verdicts):
            for cause, ms in zip(verdict.causes, getattr(verdict, parts), strict=True):
                self.parts[cause][index] = ms
        self.coverage = Coverage(self.ms[self.known], weights[self.known], of_all)
        self.in_tail = self.ms >= self.coverage.tail_from_ms

    def p99(self) -> float:
        """Of all requests, judged or not."""
        if (of_all := self.coverage.p99_of_all) is not None:
            return of_all
        return quantiles(self.ms[self.known], [TAIL], self.weights[self.known])[0]

    def p99_if(self, ms: Array) -> float | None:
        """If the judged requests took `ms`, where NaN is a request that is gone.

        Nobody knows what a request without a verdict would take then. It is None if that would decide the answer.
        """
        stay = ~np.isnan(ms)
        if not stay.any():
            return None
        unjudged_ms, counts = self.coverage.slowest_possible()
        weights = np.concatenate([self.weights[stay], counts])
        [least] = quantiles(np.concatenate([ms[stay], np.zeros(counts.size)]), [TAIL], weights)
        [most] = quantiles(np.concatenate([ms[stay], unjudged_ms]), [TAIL], weights)
        return round(most, 3) if most <= (1 + MAX_DOUBT) * least else None

    def tail_ms(self, ms: Array) -> float:
        return float(np.sum((ms * self.weights)[self.in_tail]))

    def share(self, ms: Array) -> float:
        total_ms = self.tail_ms(self.ms)
        return round(self.tail_ms(ms) / total_ms, 4) if total_ms else 0.0

    def own(self) -> Array:
        return np.asarray(np.maximum(self.ms - sum(self.parts.values()), 0))


def metrics_of(verdicts: list[Verdict], weights: Array, of_all: Latency) -> dict[str, Metric]:
    """Those that some request has. `of_all` is of every completed request, judged or not."""
    every = {name: Metric(verdicts, weights, name, of_all.get(name)) for name in DIVIDED}
    return {name: metric for name, metric in every.items() if metric.known.any() or metric.coverage.unjudged}


def p99_without(name: str, metrics: Mapping[str, Metric]) -> dict[str, float]:
    """Each request loses that cause's time. Those that it hit also met its backlog, so they get the usual load."""
    if name not in BY_NAME:
        return {}
    e2e = metrics["e2e"]
    hit = e2e.parts[name] >= HIT_FROM[BY_NAME[name].follows] * e2e.ms
    hit |= np.array([name in verdict.behind for verdict in e2e.verdicts])  # They met something that it led to.
    estimates = {metric: each.p99_if(_without(name, each, hit)) for metric, each in metrics.items()}
    return {metric: ms for metric, ms in estimates.items() if ms is not None}


def _without(name: str, metric: Metric, hit: Array) -> Array:
    none, own = np.zeros(metric.ms.size), metric.own()
    loads = [ms for other, ms in metric.parts.items() if other in BY_NAME and BY_NAME[other].follows == "load"]
    all_load = sum(loads, none)
    load = all_load - metric.parts[name] if BY_NAME[name].follows == "load" else all_load
    spared = ~hit & ~np.isnan(own)
    usual = load
    # A fault that is nearly always there spares only the quietest moments, which do not show the usual load.
    shows_usual = BY_NAME[name].follows == "load" or np.average(spared, weights=metric.weights) >= MIN_SPARED
    if shows_usual and (own_ms := np.sum((own * metric.weights)[spared])) > 0:
        usual = np.where(hit, np.minimum(load, own * np.sum((load * metric.weights)[spared]) / own_ms), load)
    # Steps vary, so some of each is unexplained; with less time in steps there is less of that.
    shrink = np.nan_to_num((own + usual) / np.maximum(own + all_load, 1e-9))
    noise_saved = metric.parts.get(UNEXPLAINED, none) * (1 - shrink) * hit
    return np.asarray(np.maximum(metric.ms - metric.parts[name] - (load - usual) - noise_saved, 0))
