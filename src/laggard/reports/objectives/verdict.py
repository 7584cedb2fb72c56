"""Whether an objective was met, from the same sums for files and for the store."""

from collections import Counter

from laggard.records.answers.objectives import Result, State, outcomes_of
from laggard.records.counting import Percentiles, Sums, counted
from laggard.records.groups import grouped
from laggard.records.objectives import Objective, burn_rate
from laggard.records.outcomes import mostly_unfinished, unfinished
from laggard.reports.figures import MIN_BEYOND, enough_for


def judge(objective: Objective, sums: list[Sums], percentiles: dict[str, Percentiles]) -> list[Result]:
    """An entry for each group, the largest first. There is always one, so that no evidence is never a pass."""
    groups = grouped(sums, lambda each: each.group)
    entries = [_entry(objective, group, own, percentiles.get(group)) for group, own in groups.items()]
    run_unfinished = mostly_unfinished(_outcomes(sums))
    for entry in entries:
        is_unfinished = mostly_unfinished(outcomes_of(entry)) and (run_unfinished or _fails_alone(entry))
        if is_unfinished and entry["state"] != "missed":
            entry.update({"state": "unfinished", "too_few": False, "budget_left": None})
    entries = [entry for entry in entries if entry["state"] != "no_requests"] or entries[:1]
    return sorted(entries, key=lambda each: (-each["total"], each["group"])) or [_entry(objective, "", [], None)]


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
        within = value <= objective.limit if objective.or_equal else value < objective.limit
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
