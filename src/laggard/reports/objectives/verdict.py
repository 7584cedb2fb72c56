"""Whether an objective was met, and if not, why. Files and the store give the same sums for this."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from laggard.records.answers.blame import Why
from laggard.records.answers.objectives import RangeResult, Result, State, outcomes_of
from laggard.records.counting import Misses, Percentiles, Sums, counted
from laggard.records.groups import grouped
from laggard.records.latency import measure
from laggard.records.objectives import MAX_GROUPS, OTHER_GROUPS, Objective, burn_rate, tail_of
from laggard.records.outcomes import mostly_unfinished, unfinished
from laggard.records.rows import Request, Verdict
from laggard.records.selection import LABEL_PREFIX
from laggard.records.shapes import shape_name, shape_of
from laggard.records.summary import TimeRange
from laggard.records.times import SECOND
from laggard.records.verdicts import ENOUGH_JUDGED, OWN_WORK, charges_of
from laggard.reports.figures import MIN_BEYOND, enough_for
from laggard.reports.tail.blame import Part, Scene
from laggard.reports.tail.crowd import Traffic
from laggard.reports.tail.why import main_cause, why_of

_OUTCOME_ADVICE = {
    "running": "They are past the limit and have not ended. See whether the engine stands still or is overloaded.",
    "cancelled": "Callers gave up after the limit had passed. See whether the engine stood still or was overloaded.",
    "failed": "Mend the errors first: the times of the requests that completed say little while others fail.",
}


def judge(
    objective: Objective, sums: list[Sums], percentiles: dict[str, Percentiles], running: Iterable[Request] = ()
) -> list[Result]:
    """An entry for each group, the largest first. There is always one, so that no evidence is never a pass."""
    sums = _with_running(objective, sums, percentiles, running)
    groups = grouped(sums, lambda each: each.group)
    entries = [_entry(objective, group, own, percentiles.get(group)) for group, own in groups.items()]
    run_unfinished = mostly_unfinished(_outcomes(sums))
    for entry in entries:
        is_unfinished = mostly_unfinished(outcomes_of(entry)) and (run_unfinished or _fails_alone(entry))
        if is_unfinished and entry["state"] != "missed":
            entry.update({"state": "unfinished", "too_few": False, "budget_left": None})
    entries = [entry for entry in entries if entry["state"] != "no_requests"] or entries[:1]
    return sorted(entries, key=lambda each: (-each["total"], each["group"])) or [_entry(objective, "", [], None)]


def in_range(objective: Objective, results: list[Result], seen: TimeRange | None) -> list[RangeResult]:
    """`seen` is from the first request's end to the last one's."""
    window_s = objective.over_ns and objective.over_ns // SECOND
    covered_s = round((seen.end_ns - seen.start_ns) / SECOND) if seen else None
    return [{**each, "window_s": window_s, "covered_s": covered_s} for each in results]


def _fails_alone(entry: Result) -> bool:
    """A few cancelled requests do not fail a small group. Nor does a shape fail: requests cut short have their own."""
    return unfinished(outcomes_of(entry)) > MIN_BEYOND and entry["by"] != "shape"


def _outcomes(sums: list[Sums]) -> Counter[str]:
    outcomes = Counter[str]()
    for each in sums:
        outcomes[each.outcome] += each.requests
    return outcomes


def _entry(objective: Objective, group: str, sums: list[Sums], percentiles: Percentiles | None) -> Result:
    counts, outcomes = counted(objective, sums), _outcomes(sums)
    total, bad = sum(count.total for count in counts), sum(count.bad for count in counts)
    completed = [each for each in sums if each.outcome == "completed"]
    slow, measured = sum(each.over for each in completed), sum(each.measured for each in completed)
    value = _value(objective, percentiles)
    burn = burn_rate(objective, total, bad)
    spent = burn is not None and round(burn, 9) > 1
    state: State
    if value is None and not spent and outcomes["completed"]:
        state = "not_measured"
    elif value is None:
        state = "missed" if spent else "no_requests"
    else:
        # The percentile decides, so that it agrees with a report. Failures are not in it, so the budget decides too.
        within = objective.is_within(value)
        state = "missed" if not within or (spent and (bad > slow or objective.over_ns)) else "met"
    judged = state in ("met", "missed")
    return {
        "objective": objective.text,
        "metric": objective.metric,
        "level": objective.level,
        "by": objective.by or None,
        "group": group,
        "state": state,
        "too_few": judged and total < enough_for(objective.level),
        "needs": enough_for(objective.level),
        "unit": "ratio" if objective.is_ratio else "ms",
        "measured": value,
        "limit": objective.limit,
        "total": total,
        "bad": bad,
        "slow": slow,
        "bad_failed": sum(count.failed for count in counts),
        "completed": outcomes["completed"],
        "failed": outcomes["failed"],
        "cancelled": outcomes["cancelled"],
        "running": outcomes["running"],
        "unmeasured": None if objective.metric == "itl" else outcomes["completed"] - measured,
        "budget_left": round(1 - burn, 6) if judged and objective.over_ns and burn is not None else None,
        "judged_share": None,
        "why": None,
    }


def _value(objective: Objective, percentiles: Percentiles | None) -> float | None:
    if percentiles is None:
        return None
    median_ms, level_ms = (round(ms, 7) for ms in percentiles)  # As `figures` does.
    if not objective.is_ratio:
        return level_ms
    return level_ms / median_ms if median_ms else None


def _with_running(
    objective: Objective, sums: list[Sums], percentiles: Mapping[str, Percentiles], running: Iterable[Request]
) -> list[Sums]:
    """A running request is bad once it has passed the limit, and until then it is neither good nor bad."""
    if objective.of_flows:
        return sums
    groups, added = {each.group for each in sums}, []
    for request in filter(objective.selection.holds, running):
        group = group_of(request, objective.by)
        if group not in groups and len(groups) >= MAX_GROUPS:
            group = OTHER_GROUPS
        groups.add(group)
        so_far_ms = _so_far_ms(request, objective.metric)
        bad = int(so_far_ms is not None and so_far_ms >= limit_of(objective, percentiles, group))
        added.append(Sums(0, group, "running", requests=1, measured=bad, over=bad, unanswered=0))
    return sums + added


def limit_of(objective: Objective, percentiles: Mapping[str, Percentiles], group: str) -> float:
    """The milliseconds from which a value is bad. A ratio's limit follows from its group's median."""
    return objective.bad_from_ms(percentiles[group].median_ms if group in percentiles else None)


def _so_far_ms(request: Request, metric: str) -> float | None:
    """The least that the metric can come to. The pace of its tokens is not known until it ends."""
    if metric in ("itl", "tpot"):
        return None
    measured = measure(request)
    awaits_first_token = metric == "ttft" and measured["ttft"] is None and not request.output_tokens
    return measured["e2e" if awaits_first_token else metric]


def group_of(request: Any, by: str) -> str:
    """Of a request or a flow."""
    if by.startswith(LABEL_PREFIX):
        return str(request.labels.get(by.removeprefix(LABEL_PREFIX), ""))
    if by == "shape":
        return shape_name(shape_of(request))
    return str(getattr(request, by)) if by else ""


def blamed_metric(objective: Objective) -> str:
    """The figure by which a single request breaks the limit."""
    return "max_gap" if objective.metric == "itl" else objective.metric


def why_missed(objective: Objective, entry: Result, misses: Misses) -> Why | None:
    if entry["bad"] > 2 * entry["slow"]:
        return _not_completed(entry, misses.failures)
    if entry["judged_share"] is not None and entry["judged_share"] < ENOUGH_JUDGED:
        return None
    spent: defaultdict[str, float] = defaultdict(float)
    for verdict in misses.verdicts:
        for cause, ms in _parts(objective.metric, verdict).items():
            spent[cause] += ms
    if not (main := main_cause(spent, objective.metric)):
        return None
    parts = [
        Part(verdict, charge, own[charge["cause"]])
        for verdict in misses.verdicts
        if (own := _parts(objective.metric, verdict))
        for charge in charges_of(verdict)
    ]
    seen = {(verdict.end_ns, verdict.id): (verdict, 1.0) for verdict in (*misses.verdicts, *misses.usual)}
    several_replicas = len({verdict.replica for verdict, _ in seen.values()}) > 1
    return why_of(main, spent, parts, Scene(misses.processes, Traffic(list(seen.values())), several_replicas))


def _not_completed(entry: Result, failures: Counter[str]) -> Why:
    reason = None
    if entry["bad_failed"] * 2 >= entry["bad"] - entry["slow"]:
        cause = "failed"
        reason = next((reason for reason, count in failures.most_common(1) if count > entry["failed"] / 2), None)
    else:
        cause = "running" if entry["running"] > entry["cancelled"] else "cancelled"
    return {
        "cause": cause,
        "title": f"{cause} requests",
        "behind": None,
        "overload": False,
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
    if tail_of(metric) == "max_gap":
        whole_ms, parts_ms = verdict.max_gap_ms or 0, verdict.cause_gap_ms
    elif tail_of(metric) == "ttft" and verdict.ttft_ms is not None:
        whole_ms, parts_ms = verdict.ttft_ms, verdict.cause_ttft_ms
    elif metric in ("tpot", "decode"):
        whole_ms -= verdict.ttft_ms or 0
        parts_ms = [ms - first_ms for ms, first_ms in zip(parts_ms, verdict.cause_ttft_ms, strict=True)]
    parts = dict(zip(verdict.causes, parts_ms, strict=True)) | {OWN_WORK: whole_ms - sum(parts_ms)}
    return {name: max(ms, 0) for name, ms in parts.items()}
