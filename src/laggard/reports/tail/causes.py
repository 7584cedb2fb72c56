"""Why the tail is what it is: the verdicts of the requests at or above the P99 of all requests, added up."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from laggard.diagnosis.arrays import Array, floats
from laggard.diagnosis.causes import BY_NAME, batch_size, gpu_throttling, prefill_stall, queueing
from laggard.diagnosis.story import MIN_GAP_MS
from laggard.records.answers.blame import Why, Widespread
from laggard.records.answers.report import Straggler, Tail, TailAnalysis, TailCause
from laggard.records.objectives import MAX_DIAGNOSED
from laggard.records.rows import Verdict
from laggard.records.sketch import GAMMA
from laggard.records.summary import Latency, Summary
from laggard.records.verdicts import (
    ENOUGH_JUDGED,
    NOTICED_SHARE,
    OWN_WORK,
    STRAGGLER_CAUSES,
    UNEXPLAINED,
    Charge,
    Culprit,
    charges_of,
    replica_of,
)
from laggard.reports.figures import MIN_BEYOND
from laggard.reports.tail.advice import advice_for
from laggard.reports.tail.blame import Part, Scene, blame_of, top_culprits
from laggard.reports.tail.contrast import sets_apart
from laggard.reports.tail.crowd import Traffic
from laggard.reports.tail.metric import Metric, metrics_of, p99_without
from laggard.reports.tail.pools import pools_of
from laggard.reports.tail.why import main_cause, why_of
from laggard.reports.visibility import to_explain
from laggard.reports.wording import MIN_SHARE_TO_LIST

WIDE_SHARE, WIDE_REQUESTS = 0.25, 0.02  # Of a request's time, and of all requests.
# Any busy engine has these. Where they are large, they show in the tail of the first token or of the gaps.
_ALWAYS_THERE = (queueing.CAUSE.name, batch_size.CAUSE.name, prefill_stall.CAUSE.name)


def describe_tail(summary: Summary, phase: str = "") -> TailAnalysis:
    """`summary.latency` shows which requests have no verdict. With `phase`, a main cause must be able to delay that."""
    if not summary.verdicts:
        return {"causes": [], "stragglers": [], "tail": None}
    verdicts, weights = [verdict for verdict, _ in summary.verdicts], floats(weight for _, weight in summary.verdicts)
    every = metrics_of(verdicts, weights, _at_least(summary))
    judged = {name: metric.coverage.of_tail() for name, metric in every.items()}
    enough = [name for name in every if judged[name]["share"] >= ENOUGH_JUDGED]
    # Causes are ranked by the end-to-end tail, so without that one none is named.
    metrics = {name: every[name] for name in enough} if "e2e" in enough else {}
    e2e = metrics.get("e2e")
    in_any_tail = {int(n) for metric in metrics.values() for n in np.flatnonzero(metric.in_tail)}
    charges = {n: charges_of(verdicts[n]) for n in sorted(in_any_tail)}
    parts = {name: _parts(metric, charges) for name, metric in metrics.items()}
    several_replicas = len({verdict.replica for verdict in verdicts}) > 1
    scene = Scene(summary.processes, Traffic([*summary.verdicts, *summary.earlier]), several_replicas)
    evidence = to_explain(summary)
    causes: list[TailCause] = []
    for name in sorted(e2e.parts if e2e else ()):
        shares = {metric: each.share(each.parts[name]) for metric, each in metrics.items()}
        if max(shares.values()) < MIN_SHARE_TO_LIST:
            continue
        blame = {
            metric: blame_of(name, parts[metric], each.tail_ms(each.ms), scene) for metric, each in metrics.items()
        }
        shown = "e2e" if shares["e2e"] >= MIN_SHARE_TO_LIST else max(shares, key=shares.__getitem__)
        own = [(verdicts[n], weights[n], charge) for n in charges for charge in charges[n] if charge["cause"] == name]
        advice = advice_for(name, summary.processes, own, blame[shown]["behind"])
        if name == UNEXPLAINED:
            advice["advice"] = evidence
        causes.append(
            {
                "cause": name,
                "share": shares["e2e"],
                "shares": shares,
                **blame[shown],
                "culprits_of": shown,
                "culprits_by_latency": {metric: each["culprits"] for metric, each in blame.items()},
                "overload_in": [metric for metric, each in blame.items() if each["overload"]],
                "p99_without_ms": p99_without(name, metrics),
                **advice,
            }
        )
    whole = (Part(verdicts[n], charge, float(weights[n]) * charge["ms"]) for n in charges for charge in charges[n])
    # A judge that is behind takes the slowest first, and those do not show what the rest are like.
    of_all = e2e if e2e and weights.sum() >= ENOUGH_JUDGED * (weights.sum() + e2e.coverage.unjudged) else None
    tail: Tail = {
        "requests": judged["e2e"]["requests"],
        "until_ns": None,
        "judged": judged,
        "sampled": bool(weights.max() > 1),
        "from_steps": sum(verdict.from_steps for verdict in verdicts) >= len(verdicts) / 2,
        "own_shares": {name: metric.share(metric.own()) for name, metric in metrics.items()},
        "why": {
            name: why for name, metric in metrics.items() if (why := _why(metric, phase or name, parts[name], scene))
        },
        "widespread": _widespread(of_all, scene) if of_all else None,
        "to_explain": evidence,
        "follows": _follows(of_all, weights) if of_all else None,
        "culprits": top_culprits(whole, several_replicas),
        "culprits_by_latency": {name: top_culprits(own, several_replicas) for name, own in parts.items()},
        "sets_apart": sets_apart(verdicts, weights, of_all.ms, of_all.in_tail) if of_all else [],
        "pools": pools_of(metrics),
    }
    causes.sort(key=lambda cause: -cause["share"])
    return {"causes": causes, "stragglers": stragglers_of(summary.verdicts), "tail": tail}


def _at_least(summary: Summary) -> Latency:
    """A sketch may put a percentile above the requests that it stands for, which would then seem to have no verdict."""
    scale = 1 / GAMMA if summary.from_rollups else 1
    return {
        name: replace(each, percentiles_ms=[ms * scale for ms in each.percentiles_ms])
        for name, each in summary.latency.items()
    }


def _parts(metric: Metric, charges: dict[int, list[Charge]]) -> list[Part]:
    """What each charge added to this latency's tail."""
    return [
        Part(metric.verdicts[n], charge, float(ms), float(metric.weights[n]))
        for n in np.flatnonzero(metric.in_tail).tolist()
        for charge in charges[n]
        if (ms := metric.weights[n] * metric.parts[charge["cause"]][n])
    ]


def _why(metric: Metric, name: str, parts: list[Part], scene: Scene) -> Why | None:
    spent_ms = {cause: metric.tail_ms(ms) for cause, ms in {**metric.parts, OWN_WORK: metric.own()}.items()}
    return why_of(cause, spent_ms, parts, scene) if (cause := main_cause(spent_ms, name)) else None


def _widespread(e2e: Metric, scene: Scene) -> Widespread | None:
    """The tail end to end may be a few long requests, which hide what many shorter ones lost."""
    hit = {
        name: (ms >= WIDE_SHARE * e2e.ms) & (ms >= MIN_GAP_MS)
        for name, ms in e2e.parts.items()
        if name in BY_NAME and name not in _ALWAYS_THERE
    }
    least = max(MIN_BEYOND, e2e.weights.sum() * WIDE_REQUESTS)
    lost_ms = {
        name: (e2e.parts[name] * e2e.weights)[own].sum() for name, own in hit.items() if e2e.weights[own].sum() >= least
    }
    if not (cause := max(sorted(lost_ms), key=lost_ms.__getitem__, default=None)):
        return None
    weights, places = e2e.weights * hit[cause], np.flatnonzero(hit[cause])
    spent_ms = {name: float(ms @ weights) for name, ms in {**e2e.parts, OWN_WORK: e2e.own()}.items()}
    # The culprits come from an even few of them, which stand for all.
    few = places[:: -(-places.size // MAX_DIAGNOSED)].tolist()
    scale = spent_ms[cause] / float(e2e.parts[cause][few] @ weights[few])
    parts = [
        Part(e2e.verdicts[n], charge, scale * float(weights[n]) * charge["ms"], scale * float(weights[n]))
        for n in few
        for charge in charges_of(e2e.verdicts[n])
    ]
    return {**why_of(cause, spent_ms, parts, scene), "requests": round(weights.sum())}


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


def stragglers_of(verdicts: list[tuple[Verdict, int]]) -> list[Straggler]:
    found: dict[tuple[str, int], Straggler] = {}
    for verdict, weight in verdicts:
        for charge, culprit in _slow_ranks(verdict):
            rank, gpu, replica = culprit.get("rank", 0), culprit.get("gpu"), replica_of(verdict, culprit)
            entry = found.setdefault(
                (replica, rank),
                Straggler(rank=rank, gpu=gpu, replica=replica, lost_ms=0.0, basis="inferred", why=None),
            )
            entry["lost_ms"] = round(entry["lost_ms"] + weight * culprit.get("ms", 0), 3)
            if charge.get("basis") == "measured":
                entry["basis"] = "measured"
            if gpu_throttling.CAUSE.name in (charge["cause"], "behind" in charge and charge["behind"]["cause"]):
                entry["why"] = gpu_throttling.CAUSE.name
    # One that cost less in all than a single request takes is no reason to drain a replica.
    least_ms = np.median([verdict.latency_ms for verdict, _ in verdicts] or [0])
    return sorted((each for each in found.values() if each["lost_ms"] >= least_ms), key=lambda each: -each["lost_ms"])


def _slow_ranks(verdict: Verdict) -> Iterator[tuple[Charge, Culprit]]:
    """Those that cost this request enough to notice."""
    if set(STRAGGLER_CAUSES).isdisjoint(verdict.causes):
        return
    for charge in charges_of(verdict):
        if charge["cause"] in STRAGGLER_CAUSES and charge["ms"] >= NOTICED_SHARE * verdict.latency_ms:
            yield from ((charge, culprit) for culprit in charge.get("culprits", ()))
