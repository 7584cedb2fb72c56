"""Why an objective was missed, from the requests that broke it."""

from collections import Counter, defaultdict

from laggard.diagnosis.causes import BY_NAME
from laggard.diagnosis.reach import can_delay, holds_own_work
from laggard.records.answers.objectives import Result, WhyMissed
from laggard.records.counting import Misses
from laggard.records.objectives import Objective
from laggard.records.rows import Verdict
from laggard.records.verdicts import ENOUGH_JUDGED, OWN_WORK, UNEXPLAINED, charges_of
from laggard.reports.tail.advice import advice_for
from laggard.reports.tail.culprits import Part, blame_of

MIN_SHARE = 0.25  # With less, a cause is named only if own work and the unexplained are under twice as much.
MIN_SHARE_ALONE = 0.1  # For a phase that holds none of a request's own work.
_BEFORE_THE_FIRST_TOKEN = ("ttft", "retry", "queue", "prefill")
_OWN_ADVICE = "Their size explains it: set the objective `by shape`, raise the limit, or use a faster model or GPU."
_OUTCOME_ADVICE = {
    "running": "They are past the limit and have not ended. See whether the engine stands still or is overloaded.",
    "cancelled": "Callers gave up after the limit had passed. See whether the engine stood still or was overloaded.",
    "failed": "Mend the errors first: the times of the requests that completed say little while others fail.",
}


def blamed_metric(objective: Objective) -> str:
    """The figure by which a single request breaks the limit."""
    return "max_gap" if objective.metric == "itl" else objective.metric


def why_missed(objective: Objective, entry: Result, misses: Misses) -> WhyMissed | None:
    if entry["bad"] > 2 * entry["slow"]:
        return _not_completed(entry, misses.failures)
    if entry["judged_share"] is not None and entry["judged_share"] < ENOUGH_JUDGED:
        return None
    spent: defaultdict[str, float] = defaultdict(float)
    for verdict in misses.verdicts:
        for cause, ms in _parts(objective.metric, verdict).items():
            spent[cause] += max(ms, 0)
    if not (total_ms := sum(spent.values())):
        return None
    rest = max((OWN_WORK, UNEXPLAINED), key=lambda name: spent[name])
    possible_ms = {name: spent[name] if can_delay(name, objective.metric) else 0 for name in BY_NAME}
    named = max(possible_ms, key=possible_ms.__getitem__)
    named_ms = possible_ms[named]
    if holds_own_work(objective.metric):
        main = named if named_ms >= min(MIN_SHARE * total_ms, spent[rest] / 2) else rest
    elif named_ms >= MIN_SHARE_ALONE * total_ms:
        main = named
    else:
        return None
    charges = [(v, 1.0, charge) for v in misses.verdicts for charge in charges_of(v) if charge["cause"] == main]
    advice = _OWN_ADVICE if main == OWN_WORK else advice_for(main, misses.processes, charges)
    parts = [
        Part(verdict, charge, max(_parts(objective.metric, verdict).get(main, 0), 0)) for verdict, _, charge in charges
    ]
    blame = blame_of(parts, total_ms, several_replicas=len({verdict.replica for verdict in misses.verdicts}) > 1)
    return {
        "cause": main,
        "share": round(spent[main] / total_ms, 4),
        **blame,
        "advice": advice,
    }


def _not_completed(entry: Result, failures: Counter[str]) -> WhyMissed:
    reason = None
    if entry["bad_failed"] * 2 >= entry["bad"] - entry["slow"]:
        cause = "failed"
        reason = next((reason for reason, count in failures.most_common(1) if count > entry["failed"] / 2), None)
    else:
        cause = "running" if entry["running"] > entry["cancelled"] else "cancelled"
    return {
        "cause": cause,
        "share": round(1 - entry["slow"] / entry["bad"], 4),
        "culprit_tenant": None,
        "culprits": [],
        "basis": "measured",
        "culprit": reason or None,
        "advice": _OUTCOME_ADVICE[cause],
    }


def _parts(metric: str, verdict: Verdict) -> dict[str, float]:
    """Divides the part of the request that the metric covers among the causes and its own work."""
    whole_ms, parts_ms = verdict.latency_ms, verdict.cause_ms
    if metric in ("itl", "max_gap"):
        whole_ms, parts_ms = verdict.max_gap_ms or 0, verdict.cause_gap_ms
    elif metric in _BEFORE_THE_FIRST_TOKEN and verdict.ttft_ms is not None:
        whole_ms, parts_ms = verdict.ttft_ms, verdict.cause_ttft_ms
    elif metric in ("tpot", "decode"):
        whole_ms -= verdict.ttft_ms or 0
        parts_ms = [ms - first_ms for ms, first_ms in zip(parts_ms, verdict.cause_ttft_ms, strict=True)]
    return dict(zip(verdict.causes, parts_ms, strict=True)) | {OWN_WORK: whole_ms - sum(parts_ms)}
