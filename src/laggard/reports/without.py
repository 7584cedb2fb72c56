"""What P99 would be without a cause, worked out again from the requests."""

import json
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from laggard.diagnosis.arrays import Array, floats
from laggard.diagnosis.causes import BY_NAME
from laggard.records.rows import Verdict
from laggard.records.verdicts import UNEXPLAINED
from laggard.reports.contrast import weighted_quantile

# The share of its latency from which a request counts as hit. Some load is always there, so that takes more.
HIT_FROM = {"fault": 0.05, "load": 0.25}


class Metric:
    """One figure of every request, and each cause's part of it."""

    def __init__(self, verdicts: list[Verdict], weights: Array, total: str, parts: str) -> None:
        self.ms = floats(getattr(verdict, total) for verdict in verdicts)
        self._known, self.weights = ~np.isnan(self.ms), weights
        self.parts: defaultdict[str, Array] = defaultdict(lambda: np.zeros(len(verdicts)))
        for index, verdict in enumerate(verdicts):
            for cause, ms in zip(verdict.causes, getattr(verdict, parts), strict=True):
                self.parts[cause][index] = ms
        self.in_tail = self.ms >= self.p99(self.ms) - 1e-9 if self._known.any() else self._known

    def p99(self, ms: Array) -> float:
        return weighted_quantile(ms[self._known], self.weights[self._known], 0.99)

    def share(self, ms: Array) -> float:
        total = np.sum((self.ms * self.weights)[self.in_tail])
        return round(float(np.sum((ms * self.weights)[self.in_tail]) / total), 4) if total else 0.0

    def own(self) -> Array:
        return np.asarray(np.maximum(self.ms - sum(self.parts.values()), 0))


def led_to_queues(verdicts: list[Verdict]) -> dict[str, Array]:
    """For each cause, the requests that met something with it behind."""
    led_to: defaultdict[str, Array] = defaultdict(lambda: np.zeros(len(verdicts), dtype=bool))
    for index, verdict in enumerate(verdicts):
        for charge in json.loads(verdict.detail) if '"behind"' in verdict.detail else ():
            if "behind" in charge:
                led_to[charge["behind"]["cause"]][index] = True
    return dict(led_to)


def p99_without(name: str, metrics: Mapping[str, Metric], led_to: Array | None) -> dict[str, float]:
    """Each request loses that cause's time. Those that it hit also met its backlog, so they get the usual load."""
    if name not in BY_NAME:
        return {}
    e2e = metrics["e2e"]
    hit = e2e.parts[name] >= HIT_FROM[BY_NAME[name].follows] * e2e.ms
    hit |= False if led_to is None else led_to
    return {metric: round(each.p99(_without(name, each, hit)), 3) for metric, each in metrics.items()}


def _without(name: str, metric: Metric, hit: Array) -> Array:
    none, own = np.zeros(metric.ms.size), metric.own()
    loads = [ms for other, ms in metric.parts.items() if other in BY_NAME and BY_NAME[other].follows == "load"]
    all_load = sum(loads, none)
    load = all_load - metric.parts[name] * (BY_NAME[name].follows == "load")
    spared = ~hit & ~np.isnan(own)
    usual = load
    if (own_ms := np.sum((own * metric.weights)[spared])) > 0:
        usual = np.where(hit, np.minimum(load, own * np.sum((load * metric.weights)[spared]) / own_ms), load)
    # Steps vary, so some of each is unexplained; with less time in steps there is less of that.
    shrink = np.nan_to_num((own + usual) / np.maximum(own + all_load, 1e-9))
    noise_saved = metric.parts.get(UNEXPLAINED, none) * (1 - shrink) * hit
    return np.asarray(np.maximum(metric.ms - metric.parts[name] - (load - usual) - noise_saved, 0))
