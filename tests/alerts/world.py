"""A simulated service and a clock, with the real rules and incidents on top. Times are seconds from the start."""

import math
from collections import Counter

import numpy as np

from laggard.alerts.incidents import Incidents, StateFile
from laggard.alerts.rules import rules_for
from laggard.alerts.watch import Watch
from laggard.alerts.why import AlertMaker
from laggard.records.objectives import Count, tail_of
from laggard.records.summary import TimeRange
from laggard.reports.tail.why import main_cause
from laggard.runtime.config.objectives import parse_objective
from laggard.store.database import StoreError
from laggard.store.queries.alerts import SlowRequest

MINUTE, HOUR, DAY = 60, 3600, 86_400
START_NS = 20_000 * DAY * 10**9
QUEUEING = {
    "cause": "queueing",
    "shares": {"e2e": 0.7},
    "basis": "measured",
    "share": 0.7,
    "culprits": [{"name": "tenant dune", "label": "tenant dune", "kind": "tenants", "tenant": "dune", "share": 0.7}],
    "behind": None,
    "overload": False,
    "advice": "Add.",
}


def ns(seconds):
    return START_NS + round(seconds * 1e9)


def seconds(t_ns):
    return (t_ns - START_NS) / 1e9


class World:
    """A query's answer is empty unless a test sets an attribute of its name."""

    def __init__(self, folder, *objectives, step=0.25, lag=8, seed=0):
        self.folder, self.step, self.lag, self.rng = folder, step, lag, np.random.default_rng(seed)
        self.now, self.sent, self.store_is_down = 0, [], False
        self.causes = [QUEUEING]
        self._landed = {0: 0}  # By the time of a tick: how far the rows had landed.
        self._sums = {}  # By group: the running totals of requests and of bad ones, at each step.
        self.restart(*objectives)

    def restart(self, *objectives):
        self.incidents = Incidents(StateFile(self.folder), lambda alert: self.send(alert))
        rules = rules_for(list(map(parse_objective, objectives)))
        self.watch = Watch(rules, self.ask, self.incidents, AlertMaker(self.ask, self.ask, "http://dash"))

    def send(self, alert):
        self.sent.append(alert)

    def ask(self, query, *arguments):
        if self.store_is_down:
            raise StoreError("ClickHouse failed")
        return getattr(self, query.__name__, lambda *_: [])(*arguments)

    def traffic(self, length, rate=20, bad=0.0, group=""):
        """Adds to the group's script. The rate and the bad share may be arrays, with a value for each step."""
        totals = self.rng.poisson(rate * self.step, round(length / self.step))
        sums = self._sums.get(group, np.zeros((2, 1), int))
        more = np.cumsum([totals, self.rng.binomial(totals, bad)], axis=1) + sums[:, -1:]
        self._sums[group] = np.concatenate([sums, more], axis=1)
        return self

    def run(self, until=None, every=1):
        """By default to the end of the script."""
        until = until or max(sums.shape[1] - 1 for sums in self._sums.values()) * self.step
        while self.now < until:
            self.now += every
            self._landed[ns(self.now)] = max(0, self.now - self.lag)
            self.watch.tick(ns(self.now))
        return self

    def counts(self, _objective, time, bucket_ns):
        starts_ns = np.arange(time.start_ns // bucket_ns, time.end_ns // bucket_ns + 2) * bucket_ns
        edges = np.minimum(seconds(np.maximum(starts_ns, time.start_ns)), self.now - self.lag) / self.step
        found = []
        for group, sums in self._sums.items():
            totals, bads = np.diff(sums[:, np.ceil(edges).astype(int).clip(0, sums.shape[1] - 1)]).tolist()
            rows = zip(starts_ns.tolist(), totals, bads, strict=False)
            found += [Count(t_ns, group, total, bad) for t_ns, total, bad in rows if total]
        return found

    def newly_stored(self, _objective, since_ns, late_ns):
        first, last = self._landed.get(since_ns, 0), min(self.now - self.lag, self.now - late_ns / 1e9)
        return [TimeRange(ns(first), ns(last))] if first < last else []

    def slowest(self, *_):
        return [SlowRequest("slow-1", ns(self.now), True)]

    def tail_report(self, _time, _selection, phase):
        metric = tail_of(phase)
        shares = {cause["cause"]: cause["shares"].get(metric, 0) for cause in self.causes}
        own = 1 - sum(shares.values())
        main = main_cause({**shares, "own work": own}, phase or metric)
        whys = next(({metric: cause} for cause in self.causes if cause["cause"] == main), {})
        return {"causes": self.causes, "tail": {"own_shares": {metric: own}, "judged": {}, "why": whys}}

    def buckets(self, time, length):
        """The starts of those that are whole, and have landed."""
        first = max(0, math.ceil(seconds(time.start_ns) / length))
        return [n * length for n in range(first, int(min(seconds(time.end_ns), self.now - self.lag) // length))]

    @property
    def story(self):
        return [f"{alert.name} {'fires' if alert.ends_ns is None else 'resolves'}" for alert in self.sent]

    @property
    def times(self):
        return [seconds(alert.ends_ns or alert.starts_ns) for alert in self.sent]

    @property
    def firing(self):
        return Counter(incident.alert.name for incident in self.incidents.open)


def once(name):
    return [f"{name} fires", f"{name} resolves"]
