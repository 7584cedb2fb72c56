"""Why an objective was missed, from the requests that broke it."""

import json
from collections import Counter, defaultdict

from laggard.diagnosis.causes import BY_NAME
from laggard.diagnosis.reach import can_delay, holds_own_work
from laggard.records import Json
from laggard.records.counting import Misses
from laggard.records.objectives import Objective
from laggard.records.rows import Verdict
from laggard.records.verdicts import ENOUGH_JUDGED, OWN_WORK, UNEXPLAINED
from laggard.reports.tail.advice import advice_for
from laggard.reports.tail.culprits import Part, blame_of

MIN_SHARE = 0.25  # With less, a cause is named only if own work and the unexplained are under twice as much.
MIN_SHARE_ALONE = 0.1  # For a phase that holds none of a request's own work.
_BEFORE_THE_FIRST_TOKEN = ("ttft", "retry", "queue", "prefill")
_OWN_ADVICE = "Their size explains it: set the objective `by shape`, raise the limit, or use a faster model or GPU."


def blamed_metric(objective: Objective) -> str:
    """The figure by which a single request breaks the limit."""
    return "max_gap" if objective.metric == "itl" else objective.metric


def why_missed(objective: Objective, entry: Json, misses: Misses) -> Json | None:
    """`share` is of the bad for `failed`, `cancelled` and `running`, and otherwise of the slow requests' time."""
    if entry["bad"] > 2 * entry["slow"]:
        return _unserved(entry, misses.failures)
    if entry["judged_share"] is not None and entry["judged_share"] < ENOUGH_JUDGED:
        return None
    spent: defaultdict[str, float] = defaultdict(float)
    for verdict in misses.verdicts:
        for cause, ms in _parts(objective.metric, verdict).items():
            spent[cause] += max(ms, 0)
    if not (total_ms := sum(spent.values())):
        return None
    rest = max((OWN_WORK, UNEXPLAINED), key=lambda name: spent[name])
    named = max(BY_NAME, key=lambda name: spent[name] * can_delay(name, objective.metric))
    named_ms = spent[named] * can_delay(named, objective.metric)
    if holds_own_work(objective.metric):
        main = named if named_ms >= min(MIN_SHARE * total_ms, spent[rest] / 2) else rest
    elif named_ms >= MIN_SHARE_ALONE * total_ms:
        main = named
    else:
        return None
    charges = [(v, 1.0, charge) for v in misses.verdicts for charge in json.loads(v.detail) if charge["cause"] == main]
    advice = _OWN_ADVICE if main == OWN_WORK else advice_for(main, misses.processes, charges)
    parts = [
        Part(verdict, charge, max(_parts(objective.metric, verdict).get(main, 0), 0)) for verdict, _, charge in charges
    ]
    blame = blame_of(parts, total_ms, several_replicas=len({verdict.replica for verdict in misses.verdicts}) > 1)
    return {"cause": main, "share": round(spent[main] / total_ms, 4), **blame, "advice": advice}


def _unserved(entry: Json, failures: Counter[str]) -> Json:
    known: Json = {
        "share": round(1 - entry["slow"] / entry["bad"], 4),
        "culprit_tenant": None,
        "culprits": [],
        "basis": "measured",
    }
    if entry["bad_failed"] * 2 < entry["bad"] - entry["slow"]:
        if entry["running"] > entry["cancelled"]:
            advice = "They are past the limit and have not ended. See whether the engine stands still or is overloaded."
            return {"cause": "running", **known, "culprit": None, "advice": advice}
        advice = "Callers gave up after the limit had passed. See whether the engine stood still or was overloaded."
        return {"cause": "cancelled", **known, "culprit": None, "advice": advice}
    reason = next((reason for reason, count in failures.most_common(1) if count > entry["failed"] / 2), None)
    advice = "Mend the errors first: the times of the requests that completed say little while others fail."
    return {"cause": "failed", **known, "culprit": reason or None, "advice": advice}


def _parts(metric: str, verdict: Verdict) -> dict[str, float]:
    """Of the stretch of the request that the metric covers, by cause and with its own work."""
    whole_ms, parts_ms = verdict.latency_ms, verdict.cause_ms
    if metric in ("itl", "max_gap"):
        whole_ms, parts_ms = verdict.max_gap_ms or 0, verdict.cause_gap_ms
    elif metric in _BEFORE_THE_FIRST_TOKEN and verdict.ttft_ms is not None:
        whole_ms, parts_ms = verdict.ttft_ms, verdict.cause_ttft_ms
    elif metric in ("tpot", "decode"):
        whole_ms -= verdict.ttft_ms or 0
        parts_ms = [ms - first_ms for ms, first_ms in zip(parts_ms, verdict.cause_ttft_ms, strict=True)]
    return dict(zip(verdict.causes, parts_ms, strict=True)) | {OWN_WORK: whole_ms - sum(parts_ms)}
