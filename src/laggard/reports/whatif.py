"""The tail with fan-out, with hedging, or without a cause or a tenant. See `docs/causes/changes.md`."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from laggard.diagnosis.arrays import Array, floats
from laggard.diagnosis.causes import BY_NAME
from laggard.errors import LaggardError
from laggard.records.answers.changes import (
    SHOWN,
    Cases,
    FanOut,
    Hedge,
    HedgedCases,
    P99Without,
    Percentiles,
    WhatIf,
    WithoutCause,
    WithoutTenant,
)
from laggard.records.groups import grouped
from laggard.records.rows import MAX_LABEL_CHARS, Verdict
from laggard.records.selection import stored_as
from laggard.records.summary import LEVELS, Distribution, Latency
from laggard.records.verdicts import DIVIDED, ENOUGH_JUDGED
from laggard.reports.figures import enough_for, quantiles
from laggard.reports.tail.metric import metrics_of, p99_without
from laggard.reports.timings.table import INPUT_SIZES, SIZES, Timings
from laggard.runtime.units import parse_duration_ns

MAX_CALLS = 10_000
MAX_OF_A_KIND = 8
TENANT = "tenant="
SHOWN_LEVELS = tuple(LEVELS[name] for name in SHOWN)
OF_A_FAN_OUT = [
    "Each call is like a measured request, and the extra calls slow nothing down.",
    "Independent: the calls have nothing in common. Close in time: they fare like as many requests in a row.",
]
OF_A_HEDGE = [
    "The copy fares like another request of about the same lengths. The loser is cancelled at once.",
    "Independent: any such request, as on another replica. Close in time: the next one sent after the delay.",
    "The extra load slows nothing down. Near capacity it does, and hedging can make the tail worse.",
]
PAIRS = 500_000
CLASSES_PER_DOUBLING = 2
_IN_ORDER = ["ttft", "max_gap", "e2e"]
OF_A_CAUSE = [
    "Each request loses the time that its verdict gives this cause.",
    "Those that it hit also met its backlog, so they get the usual load instead.",
]
OF_A_TENANT = [
    "The tenant's requests are gone, and the others lose the time that their verdicts blame on it.",
    "A verdict names only the largest culprits; the rest of a delay is shared out as among those.",
]
WAITED_FOR = ("ttft", "e2e")


class Delay(NamedTuple):
    """One of the two is known."""

    ms: float | None = None
    level: float | None = None


class Asked(NamedTuple):
    fan_outs: list[int]
    hedges: list[Delay]
    without: list[str]  # Causes, and tenants after TENANT.


def parse_asked(fan_outs: Sequence[str], hedges: Sequence[str], without: Sequence[str]) -> Asked:
    if max(map(len, (fan_outs, hedges, without))) > MAX_OF_A_KIND:
        raise LaggardError(f"there are over {MAX_OF_A_KIND} what-ifs of one kind; ask for fewer at once")
    return Asked(list(map(_calls, fan_outs)), list(map(_delay, hedges)), list(map(_removed, without)))


def _calls(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or not 1 <= int(text) <= MAX_CALLS:
        raise LaggardError(f"{text[:40]!r} is not a fan-out; give a number of calls from 1 to {MAX_CALLS:,}")
    return int(text)


def _delay(text: str) -> Delay:
    if match := re.fullmatch(r"[pP]([1-9][0-9]?(?:\.[0-9]{1,3})?)", text):
        return Delay(level=round(float(match[1]) / 100, 5))
    try:
        return Delay(ms=parse_duration_ns(text) / 1e6)
    except LaggardError:
        raise LaggardError(f"{text[:40]!r} is not a delay; write it like 200ms, 2s or p95") from None


def _removed(text: str) -> str:
    if text not in BY_NAME and not (text.startswith(TENANT) and 0 < len(text) - len(TENANT) <= MAX_LABEL_CHARS):
        raise LaggardError(f"{text[:40]!r} cannot be taken away; give {TENANT}NAME or one of {', '.join(BY_NAME)}")
    return text


def percentiles(percentiles_ms: Iterable[float], count: float, levels: Iterable[float] = SHOWN_LEVELS) -> Percentiles:
    """Each percentile rests on the one at its level in `levels`, among `count` measured values."""
    p50, p90, p99, p999 = (round(float(ms), 7) for ms in percentiles_ms)
    too_few = [name for name, level in zip(SHOWN, levels, strict=True) if count < enough_for(level)]
    return {"p50": p50, "p90": p90, "p99": p99, "p99.9": p999, "too_few": too_few}


def tail_of(ms: Array, count: float) -> Percentiles:
    return percentiles(quantiles(ms, SHOWN_LEVELS), count)


def fan_out(timings: Timings, metric: str, calls: int) -> Cases:
    ms = timings.values(metric).ms
    # All N are under a value as often as one is, to the power of N.
    levels = [level ** (1 / calls) for level in SHOWN_LEVELS]
    return {
        "measured": tail_of(ms, ms.size),
        "independent": percentiles(quantiles(ms, levels), ms.size, levels),
        "close_in_time": tail_of(slowest_in_a_row(ms, calls), ms.size / calls) if ms.size >= calls else None,
    }


def slowest_in_a_row(ms: Array, calls: int) -> Array:
    """The largest of each `calls` neighbours, by doubling the reach."""
    reach = 1
    while step := min(reach, calls - reach):
        ms, reach = np.maximum(ms[:-step], ms[step:]), reach + step
    return ms


def hedge(timings: Timings, metric: str, delay: Delay) -> HedgedCases:
    rows, ms, _ = timings.values(metric)
    delay_ms = delay.ms or quantiles(ms, [delay.level or 0])[0]
    starts_ms, random = timings.column("start_ms")[rows], np.random.default_rng(0)
    # If no other request has about its lengths, a request's copy is as slow as the request.
    anywhere, next_sent = np.tile(ms, (max(1, PAIRS // ms.size), 1)), ms.copy()
    for group in _alike(timings, metric, rows):
        alike = group[np.argsort(starts_ms[group], kind="stable")]
        others = np.arange(alike.size) + random.integers(1, alike.size, (len(anywhere), alike.size))
        anywhere[:, alike] = ms[alike[others % alike.size]]
        next_sent[alike] = ms[alike[_next_sent(starts_ms[alike], delay_ms)]]
    independent = np.minimum(ms, delay_ms + anywhere)
    return {
        "delay_ms": round(delay_ms, 7),
        "extra_requests": round(float(np.mean(ms > delay_ms)), 6),
        # The copy runs from the delay until one of the two has answered.
        "extra_time": round(float(np.maximum(independent - delay_ms, 0).mean() / ms.mean()), 6) if ms.any() else None,
        "measured": tail_of(ms, ms.size),
        "independent": percentiles(np.quantile(independent, SHOWN_LEVELS, axis=1).mean(axis=1), ms.size),
        "close_in_time": tail_of(np.minimum(ms, delay_ms + next_sent), ms.size),
    }


def _alike(timings: Timings, metric: str, rows: Array) -> list[Array]:
    """The groups of two or more with about the same lengths."""
    names = INPUT_SIZES if metric == "ttft" else SIZES
    sizes = np.column_stack([timings.column(name)[rows] for name in names])
    classes = np.nan_to_num(np.floor(CLASSES_PER_DOUBLING * np.log2(sizes + 1)), nan=-1)
    _, group, counts = np.unique(classes, axis=0, return_inverse=True, return_counts=True)
    return [each for each in np.split(np.argsort(group, kind="stable"), np.cumsum(counts)[:-1]) if each.size > 1]


def _next_sent(starts_ms: Array, delay_ms: float) -> Array:
    """For each request, the first one sent after the delay, or else the last. Without times, the next in the file."""
    own = np.arange(starts_ms.size)
    later = own + 1 if np.isnan(starts_ms).any() else np.searchsorted(starts_ms, starts_ms + delay_ms)
    return np.where(own == own[-1], own - 1, np.clip(later, own + 1, own[-1]))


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


DEFAULT_CALLS, DEFAULT_DELAY = 10, Delay(level=0.95)


def what_if(timings: Timings, verdicts: list[tuple[Verdict, int]], asked: Asked) -> WhatIf:
    """`verdicts` are on completed requests, each with its weight. If nothing is asked, one of each kind is."""
    without = Removals(verdicts, _of_all(timings)) if verdicts and needs_verdicts(asked) else None
    notes = _notes(timings, undiagnosed=needs_verdicts(asked) and not verdicts)
    if not any(asked):
        asked = Asked([DEFAULT_CALLS], [DEFAULT_DELAY], without.likeliest() if without else [])
    metrics = [metric for metric in WAITED_FOR if timings.values(metric).ms.size]
    fan_outs: list[FanOut] = [
        {
            "calls": calls,
            "latency_ms": {metric: fan_out(timings, metric, calls) for metric in metrics},
            "assumptions": OF_A_FAN_OUT,
        }
        for calls in asked.fan_outs
    ]
    hedges: list[Hedge] = [
        {
            "percentile": f"p{100 * delay.level:g}" if delay.level else None,
            "latency_ms": {metric: hedge(timings, metric, delay) for metric in metrics},
            "assumptions": OF_A_HEDGE,
        }
        for delay in asked.hedges
    ]
    return {
        "requests": timings.outcomes.get("completed", 0),
        "unjudged": without.unjudged if without else None,
        "fan_out": fan_outs if metrics else [],
        "hedge": hedges if metrics else [],
        "without": [without.answer(name) for name in asked.without] if without else [],
        "notes": notes,
    }


def needs_verdicts(asked: Asked) -> bool:
    return bool(asked.without) or not any(asked)


def _of_all(timings: Timings) -> Latency:
    """Timings may be an even sample, so their counts are scaled up to all completed requests."""
    scale = timings.outcomes.get("completed", 0) / max(1, int(timings.ended("completed").sum()))
    return {
        metric: Distribution(round(ms.size * scale), quantiles(ms, list(LEVELS.values())), float(ms.max()))
        for metric in DIVIDED
        if (ms := timings.values(metric).ms).size
    }


def _notes(timings: Timings, undiagnosed: bool) -> list[str]:
    if not timings.values("e2e").ms.size and not timings.values("ttft").ms.size:
        return ["There are no completed requests with times."]
    notes = ["No request has a verdict yet, so nothing can be taken away."] if undiagnosed else []
    if others := timings.total - timings.outcomes.get("completed", 0):
        notes.append(f"{others:,} of {timings.total:,} requests did not complete, and are left out.")
    timed = max(timings.values(metric).ms.size for metric in WAITED_FOR)
    if len(timings) < timings.total:
        notes.append(f"This rests on {timings.sample_note()}, so requests in a row lie further apart than they did.")
    elif untimed := timings.outcomes.get("completed", 0) - timed:
        notes.append(f"{untimed:,} of the completed requests have no times, and are left out.")
    return notes
