"""What P99 would be without a cause, worked out again from the requests."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from laggard.diagnosis.arrays import Array, floats
from laggard.diagnosis.causes import BY_NAME
from laggard.records.rows import Verdict
from laggard.records.summary import Distribution, Latency
from laggard.records.verdicts import DIVIDED, UNEXPLAINED
from laggard.reports.tail.contrast import weighted_quantile
from laggard.reports.tail.coverage import TAIL, Coverage

# The share of its latency from which a request counts as hit. Some load is always there, so that takes more.
HIT_FROM = {"fault": 0.05, "load": 0.25}
MAX_DOUBT = 0.1  # How far the requests without a verdict may be able to move an estimate.


class Metric:
    """One figure of every judged request, and each cause's part of it. The tail is cut at the P99 of all requests."""

    def __init__(self, verdicts: list[Verdict], weights: Array, name: str, of_all: Distribution | None) -> None:
        total, parts = DIVIDED[name]
        self.ms = floats(getattr(verdict, total) for verdict in verdicts)
        self.known, self.weights = ~np.isnan(self.ms), weights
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
        return weighted_quantile(self.ms[self.known], self.weights[self.known], TAIL)

    def p99_if(self, ms: Array) -> float | None:
        """If the judged requests took `ms`, where NaN is a request that is gone.

        Nobody knows what a request without a verdict would take then. It is None if that would decide the answer.
        """
        stay = ~np.isnan(ms)
        if not stay.any():
            return None
        unjudged_ms, counts = self.coverage.slowest_possible()
        weights = np.concatenate([self.weights[stay], counts])
        least, most = (
            weighted_quantile(np.concatenate([ms[stay], others]), weights, TAIL)
            for others in (np.zeros(counts.size), unjudged_ms)
        )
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


def led_to_queues(verdicts: list[Verdict]) -> dict[str, Array]:
    """For each cause, the requests that met something with it behind."""
    led_to: defaultdict[str, Array] = defaultdict(lambda: np.zeros(len(verdicts), dtype=bool))
    for index, verdict in enumerate(verdicts):
        for cause in filter(None, verdict.behind):
            led_to[cause][index] = True
    return dict(led_to)


def p99_without(name: str, metrics: Mapping[str, Metric], led_to: Array | None) -> dict[str, float]:
    """Each request loses that cause's time. Those that it hit also met its backlog, so they get the usual load."""
    if name not in BY_NAME:
        return {}
    e2e = metrics["e2e"]
    hit = e2e.parts[name] >= HIT_FROM[BY_NAME[name].follows] * e2e.ms
    if led_to is not None:
        hit |= led_to
    estimates = {metric: each.p99_if(_without(name, each, hit)) for metric, each in metrics.items()}
    return {metric: ms for metric, ms in estimates.items() if ms is not None}


def _without(name: str, metric: Metric, hit: Array) -> Array:
    none, own = np.zeros(metric.ms.size), metric.own()
    loads = [ms for other, ms in metric.parts.items() if other in BY_NAME and BY_NAME[other].follows == "load"]
    all_load = sum(loads, none)
    load = all_load - metric.parts[name] if BY_NAME[name].follows == "load" else all_load
    spared = ~hit & ~np.isnan(own)
    usual = load
    if (own_ms := np.sum((own * metric.weights)[spared])) > 0:
        usual = np.where(hit, np.minimum(load, own * np.sum((load * metric.weights)[spared]) / own_ms), load)
    # Steps vary, so some of each is unexplained; with less time in steps there is less of that.
    shrink = np.nan_to_num((own + usual) / np.maximum(own + all_load, 1e-9))
    noise_saved = metric.parts.get(UNEXPLAINED, none) * (1 - shrink) * hit
    return np.asarray(np.maximum(metric.ms - metric.parts[name] - (load - usual) - noise_saved, 0))
