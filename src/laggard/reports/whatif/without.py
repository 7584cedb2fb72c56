"""P99 without a cause, or without a tenant."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np

from laggard.diagnosis.arrays import Array, floats
from laggard.diagnosis.causes import BY_NAME
from laggard.errors import LaggardError
from laggard.records.answers.whatif import P99Without, WithoutCause, WithoutTenant
from laggard.records.groups import grouped
from laggard.records.rows import Verdict
from laggard.records.selection import stored_as
from laggard.records.summary import LEVELS, Latency
from laggard.records.verdicts import ENOUGH_JUDGED
from laggard.reports.figures import enough_for
from laggard.reports.tail.metric import metrics_of, p99_without
from laggard.reports.whatif.asked import TENANT

_IN_ORDER = ["ttft", "max_gap", "e2e"]
OF_A_CAUSE = [
    "Each request loses the time that its verdict gives this cause.",
    "Those that it hit also met its backlog, so they get the usual load instead.",
]
OF_A_TENANT = [
    "The tenant's requests are gone, and the others lose the time that their verdicts blame on it.",
    "A verdict names only the largest culprits; the rest of a delay is shared out as among those.",
]


class Removals:
    """Works out P99 with a cause or a tenant taken away."""

    def __init__(self, sample: list[tuple[Verdict, int]], of_all: Latency | None = None) -> None:
        """`of_all` is of every completed request, judged or not."""
        self._verdicts, self._weights = [verdict for verdict, _ in sample], floats(weight for _, weight in sample)
        metrics = metrics_of(self._verdicts, self._weights, of_all or {})
        self._metrics = {name: metrics[name] for name in _IN_ORDER if name in metrics}
        self._blame = [_blame(verdict) for verdict in self._verdicts]
        self.unjudged = metrics["e2e"].coverage.unjudged

    def likeliest(self) -> list[str]:
        """The cause and the tenant that cost the tail most."""
        e2e = self._metrics["e2e"]
        if e2e.coverage.of_tail()["share"] < ENOUGH_JUDGED:
            return []
        shares = {name: e2e.share(ms) for name, ms in e2e.parts.items() if name in BY_NAME}
        blamed: defaultdict[str, float] = defaultdict(float)
        for row in np.flatnonzero(e2e.in_tail):
            for (cause, tenant), share in self._blame[row].items():
                blamed[TENANT + tenant] += share * e2e.parts[cause][row] * self._weights[row]
        alone = len({verdict.tenant for verdict in self._verdicts}) < 2
        return [max(by, key=by.__getitem__) for by in (shares, {} if alone else blamed) if any(by.values())]

    def answer(self, name: str) -> WithoutCause | WithoutTenant:
        return self._tenant(name.removeprefix(TENANT)) if name.startswith(TENANT) else self._cause(name)

    def _cause(self, name: str) -> WithoutCause:
        met = any(name in verdict.causes for verdict in self._verdicts)
        then: Mapping[str, float | None] = {metric: each.p99_if(each.ms) for metric, each in self._metrics.items()}
        if met:
            then = p99_without(name, self._metrics)
        assumptions = OF_A_CAUSE if met else ["No verdict names this cause. It was absent, or could not be seen."]
        everyone = np.ones(len(self._verdicts), dtype=bool)
        return {"cause": name, "p99_ms": self._figures(then, everyone), "assumptions": assumptions}

    def _tenant(self, tenant: str) -> WithoutTenant:
        names = stored_as("tenant", tenant)
        stay = np.array([verdict.tenant not in names for verdict in self._verdicts])
        blame = [
            (n, cause, share)
            for n, own in enumerate(self._blame)
            for (cause, who), share in own.items()
            if who in names
        ]
        if stay.all() and not blame:
            known = Counter(verdict.tenant for verdict in self._verdicts if verdict.tenant).most_common(5)
            examples = ", ".join(repr(name[:40]) for name, _ in known)
            fix = f"give one such as {examples}" if known else "none has a tenant"
            raise LaggardError(f"no diagnosed request is of tenant {tenant[:40]!r}; {fix}")
        then = {}
        for name, metric in self._metrics.items():
            ms = metric.ms.copy()
            for row, cause, share in blame:
                ms[row] -= share * metric.parts[cause][row]
            then[name] = metric.p99_if(np.where(stay, np.maximum(ms, 0), np.nan))
        share_of_requests = round(float(self._weights[~stay].sum() / self._weights.sum()), 4)
        p99_ms = self._figures(then, stay)
        return {"tenant": tenant, "share_of_requests": share_of_requests, "p99_ms": p99_ms, "assumptions": OF_A_TENANT}

    def _figures(self, then: Mapping[str, float | None], stay: Array) -> dict[str, P99Without]:
        return {
            name: {
                "measured": round(metric.p99(), 3),
                "without": then.get(name),
                "too_few": bool(self._weights[stay & ~np.isnan(metric.ms)].sum() < enough_for(LEVELS["p99"])),
            }
            for name, metric in self._metrics.items()
        }


def _blame(verdict: Verdict) -> dict[tuple[str, str], float]:
    """By cause and tenant, the share of that cause's time."""
    if not any(verdict.culprit_tenant):
        return {}
    # Whatever caused the queue takes its part first. The requests that stood in the queue share the rest.
    causes = zip(verdict.causes, verdict.cause_ms, verdict.behind_ms, strict=False)
    behind = {cause: min(1.0, behind_ms / ms) for cause, ms, behind_ms in causes if ms}
    columns = verdict.culprit_cause, verdict.culprit_is_behind, verdict.culprit_tenant, verdict.culprit_ms
    shares: defaultdict[tuple[str, str], float] = defaultdict(float)
    for (cause, is_behind), culprits in grouped(zip(*columns, strict=True), lambda row: row[:2]).items():
        part = behind.get(cause, 0) if is_behind else 1 - behind.get(cause, 0)
        total_ms = sum(ms for *_, ms in culprits)
        for *_, tenant, ms in culprits:
            if tenant and total_ms:
                shares[cause, tenant] += part * ms / total_ms
    return shares
