"""Why the tail is what it is: the verdicts of the requests at or above P99, added up."""

import json
from collections import defaultdict

import numpy as np

from laggard.diagnosis.arrays import Array, floats
from laggard.diagnosis.causes import BY_NAME, gpu_throttling
from laggard.records import Json
from laggard.records.rows import Verdict
from laggard.records.summary import Summary
from laggard.records.verdicts import (
    DIVIDED,
    NOTICED_SHARE,
    STRAGGLER_CAUSES,
    UNEXPLAINED,
    Culprit,
    culprit_name,
)
from laggard.reports.advice import Charged, advice_for
from laggard.reports.contrast import sets_apart
from laggard.reports.without import Metric, led_to_queues, p99_without

MIN_SHARE = 0.02
MIN_SHARE_TO_NAME = 0.1  # Of a cause. With less, a request is only one of a crowd.
MAX_CULPRITS = 5


def describe_tail(summary: Summary) -> Json:
    """The report's `causes`, `stragglers` and `tail`."""
    if not summary.verdicts:
        return {"causes": [], "stragglers": [], "tail": None}
    verdicts, weights = [verdict for verdict, _ in summary.verdicts], floats(weight for _, weight in summary.verdicts)
    every = {name: Metric(verdicts, weights, *fields) for name, fields in DIVIDED.items()}
    metrics = {name: metric for name, metric in every.items() if metric.in_tail.any()}
    in_any_tail = np.flatnonzero(np.any([metric.in_tail for metric in metrics.values()], axis=0))
    details = {n: json.loads(verdicts[n].detail) for n in in_any_tail}
    charges = [(verdicts[n], weights[n], charge) for n, detail in details.items() for charge in detail]
    led_to = led_to_queues(verdicts)
    causes: list[Json] = []
    for name in sorted(metrics["e2e"].parts):
        shares = {metric: each.share(each.parts[name]) for metric, each in metrics.items()}
        if max(shares.values()) >= MIN_SHARE:
            own = [(verdict, weight, charge) for verdict, weight, charge in charges if charge["cause"] == name]
            cause = {"cause": name, "share": shares["e2e"], "shares": shares, **blame_of(own)}
            cause["p99_without_ms"] = p99_without(name, metrics, led_to.get(name))
            causes.append(cause | {"advice": advice_for(name, summary.processes, own)})
    tail = {
        "requests": int(weights[metrics["e2e"].in_tail].sum()),
        "sampled": bool(weights.max() > 1),
        "from_steps": sum(verdict.from_steps for verdict in verdicts) >= len(verdicts) / 2,
        "own_shares": {name: metric.share(metric.own()) for name, metric in metrics.items()},
        "follows": _follows(metrics["e2e"], weights),
        "culprits": _top_culprits(charges),
        "culprits_by_latency": {
            name: _top_culprits(
                [
                    # A charge's culprits share its part of this latency as they share the whole.
                    (verdicts[n], weights[n] * metric.parts[charge["cause"]][n] / charge["ms"], charge)
                    for n in np.flatnonzero(metric.in_tail)
                    for charge in details[n]
                    if charge["ms"] and metric.parts[charge["cause"]][n]
                ]
            )
            for name, metric in metrics.items()
        },
        "sets_apart": sets_apart(verdicts, weights, metrics["e2e"].ms),
    }
    causes.sort(key=lambda cause: -cause["share"])
    return {"causes": causes, "stragglers": stragglers_of(summary.verdicts), "tail": tail}


def blame_of(charges: list[Charged]) -> Json:
    """Its largest culprits, and the one name that says most: a tenant where many of its requests share the blame."""
    top, total_ms = _top_culprits(charges), sum(weight * charge["ms"] for _, weight, charge in charges)
    named = [each for kind in ("requests", "processes", "ranks", "gpus", "replicas") for each in top[kind][:1]]
    culprit = named[0]["name"] if named else None
    everyone = (each for _, _, charge in charges for each in charge.get("culprits", ()))
    tenants = {each.get("tenant") for each in everyone if each.get("request") == culprit}
    tenant = tenants.pop() if len(tenants) == 1 else None  # Two tenants may use one id.
    if top["requests"] and top["tenants"] and top["tenants"][0]["ms"] > 2 * top["requests"][0]["ms"]:
        culprit, tenant = f"tenant {top['tenants'][0]['name']}", top["tenants"][0]["name"]
    elif named and top["requests"] and named[0]["ms"] < MIN_SHARE_TO_NAME * total_ms:
        culprit = tenant = None
    inferred = sum(weight * charge["ms"] for _, weight, charge in charges if charge.get("basis") == "inferred")
    basis = "inferred" if inferred > total_ms / 2 else "measured"
    has_basis = charges and "basis" in charges[0][2]
    return {"culprit": culprit, "culprit_tenant": tenant, "basis": basis if has_basis else None}


def _names(culprit: Culprit) -> dict[str, str | None]:
    rank = culprit_name({"rank": culprit["rank"]}) if "rank" in culprit else None
    others = {"processes": culprit.get("process"), "gpus": culprit.get("gpu"), "replicas": culprit.get("replica")}
    return {"requests": culprit.get("request"), "tenants": culprit.get("tenant"), "ranks": rank, **others}


def _top_culprits(charges: list[Charged]) -> dict[str, list[Json]]:
    totals: dict[str, dict[str, dict[str, float]]] = {kind: {} for kind in _names({})}
    for _, weight, charge in charges:
        for culprit in charge.get("culprits", ()):
            for kind, name in _names(culprit).items():
                if name:
                    by_cause = totals[kind].setdefault(name, defaultdict(float))
                    by_cause[charge["cause"]] += float(weight) * culprit.get("ms", 0)
    return {kind: _largest(by_name) for kind, by_name in totals.items()}


def _largest(by_name: dict[str, dict[str, float]]) -> list[Json]:
    ms = {name: sum(by_cause.values()) for name, by_cause in by_name.items()}
    return [
        {"name": name, "ms": round(ms[name], 3), "cause": max(sorted(by_name[name]), key=by_name[name].__getitem__)}
        for name in sorted(ms, key=lambda name: (-ms[name], name))[:MAX_CULPRITS]
    ]


def _follows(e2e: Metric, weights: Array) -> str:
    """What makes up most of the difference between a request in the tail and the average one."""
    groups = {"lengths": e2e.own()}
    for name, ms in e2e.parts.items():
        group = BY_NAME[name].follows if name in BY_NAME else UNEXPLAINED
        groups[group] = groups.get(group, 0) + ms
    return max(
        groups,
        key=lambda g: np.average(groups[g], weights=weights * e2e.in_tail) - np.average(groups[g], weights=weights),
    )


def stragglers_of(verdicts: list[tuple[Verdict, int]]) -> list[Json]:
    """Over all requests, not only the tail's. `lost_ms` adds up what each of them lost."""
    names = set(STRAGGLER_CAUSES)
    found: dict[tuple[str, int], Json] = {}
    for verdict, weight in verdicts:
        noticed_ms = NOTICED_SHARE * verdict.latency_ms
        for charge in json.loads(verdict.detail) if names.intersection(verdict.causes) else ():
            for culprit in (
                charge.get("culprits", ()) if charge["cause"] in names and charge["ms"] >= noticed_ms else ()
            ):
                rank, gpu = culprit.get("rank", 0), culprit.get("gpu")
                new = {
                    "rank": rank,
                    "gpu": gpu,
                    "replica": verdict.replica,
                    "lost_ms": 0.0,
                    "basis": "inferred",
                    "why": None,
                }
                entry = found.setdefault((verdict.replica, rank), new)
                entry["lost_ms"] = round(entry["lost_ms"] + weight * culprit.get("ms", 0), 3)
                entry["basis"] = "measured" if charge.get("basis") == "measured" else entry["basis"]
                if gpu_throttling.CAUSE.name in (charge["cause"], charge.get("behind", {}).get("cause")):
                    entry["why"] = gpu_throttling.CAUSE.name
    # One that cost less in all than a single request takes is no reason to drain a replica.
    least_ms = np.median([verdict.latency_ms for verdict, _ in verdicts] or [0])
    return sorted((each for each in found.values() if each["lost_ms"] >= least_ms), key=lambda each: -each["lost_ms"])
