"""How objectives stand in the store: now, in a range, and over time."""

from itertools import accumulate

from laggard.records.answers.objectives import RangeResult, Result, Status, Trend, TrendPoint, outcomes_of
from laggard.records.counting import Misses, Percentiles
from laggard.records.objectives import DEFAULT_FOR_NS, OTHER_GROUPS, Count, Objective, burn_rate, burn_rules
from laggard.records.outcomes import unfinished
from laggard.records.summary import TimeRange
from laggard.reports.buckets import COARSE_SIZES_S, bucket_size_s
from laggard.reports.figures import MIN_BEYOND, enough_for
from laggard.reports.objectives.verdict import blamed_metric, in_range, judge, limit_of, why_missed
from laggard.reports.wording import things_counted
from laggard.runtime.config.objectives import window_text
from laggard.store.database import Database
from laggard.store.queries.objectives import ONE_BUCKET_NS, counts, evidence, judged_span, misses
from laggard.store.queries.slow import still_running

MAX_EXPLAINED = 10
MAX_POINTS = 120


def objective_status(database: Database, objectives: list[Objective], now_ns: int) -> list[Status]:
    """An entry for each group of each objective, judged on its last `over` or `for`."""
    return [entry for objective in objectives for entry in _status(database, objective, now_ns)]


def _last(length_ns: int, now_ns: int) -> TimeRange:
    return TimeRange(max(0, now_ns - length_ns), now_ns)


def _status(database: Database, objective: Objective, now_ns: int) -> list[Status]:
    window_ns = objective.over_ns or objective.for_ns or DEFAULT_FOR_NS
    window = _last(window_ns, now_ns)
    seen = judged_span(database, objective, window)
    covered_ns = now_ns - seen.start_ns if seen else 0
    rules = burn_rules(objective)
    recent = {
        ns: {count.group: count for count in counts(database, objective, _last(ns, now_ns), ONE_BUCKET_NS)}
        for ns in sorted({ns for rule in rules for ns in (rule.long_ns, rule.short_ns)})
    }
    burn_window = window_text(rules[0].long_ns) if rules else None

    def status(entry: Result) -> Status:
        own = {ns: groups.get(entry["group"], Count(0, "", 0, 0)) for ns, groups in recent.items()}
        rates = {window_text(ns): burn_rate(objective, count.total, count.bad) for ns, count in own.items()}
        met = None
        if entry["state"] in ("met", "missed"):
            met = _met(objective, entry["total"], entry["bad"], entry["state"] == "met")
            # At a low rate a short window never fills, so waiting for more would be for ever.
            met = True if entry["state"] == "met" and not objective.over_ns else met
        elif entry["state"] == "unfinished" and unfinished(outcomes_of(entry)) > MIN_BEYOND:
            met = False
        left_ns = _lasts_ns(entry["budget_left"], rates[burn_window] if burn_window else None, covered_ns)
        return {
            **entry,
            "met": met,
            "label": _label(entry, met),
            "note": _note(objective, entry, window_ns),
            "window_s": window_ns // 10**9,
            "covered_s": round(covered_ns / 1e9),
            "burn_rates": dict.fromkeys(rates) if entry["state"] == "not_measured" else rates,
            "burn_window": burn_window,
            "runs_out_ns": None if left_ns is None or met is None else now_ns + left_ns,
        }

    entries, _ = _judged(database, objective, window, exact=False)
    return list(map(status, entries))


def _label(entry: Result, met: bool | None) -> str:
    if entry["state"] == "met":
        return "Met so far" if entry["too_few"] else "Met"
    if entry["state"] == "missed":
        return "At risk" if met is None else "Missed"
    if entry["state"] == "unfinished":
        return "Too few yet" if met is None else "Mostly unfinished"
    return "Not measured" if entry["state"] == "not_measured" else "No requests"


def _note(objective: Objective, entry: Result, window_ns: int) -> str:
    sentences = []
    if entry["too_few"]:
        things = things_counted(objective.metric)
        sentences.append(
            f"{entry['bad']:,} of the {entry['total']:,} {things} in the last {window_text(window_ns)} missed it, "
            f"and this percentile needs {entry['needs']:,} to be sure."
        )
    if not objective.over_ns:
        sentences.append(
            f"For an error budget, add it again with `over 30d` in place of `for {window_text(window_ns)}`."
        )
    return " ".join(sentences)


def _judged(
    database: Database, objective: Objective, time: TimeRange, exact: bool
) -> tuple[list[Result], dict[str, Percentiles]]:
    sums, percentiles = evidence(database, objective, time, exact)
    running = still_running(database, time, objective.selection)
    return judge(objective, sums, percentiles, running), percentiles


def _met(objective: Objective, total: int, bad: int, within: bool) -> bool | None:
    """None on too few requests, unless so many are bad that it would be missed even with enough good ones."""
    return within if total >= enough_for(objective.level) or bad > MIN_BEYOND else None


def _lasts_ns(budget_left: float | None, rate: float | None, covered_ns: int) -> int | None:
    """If traffic stays as it was. The budget is a share of the requests seen, so it scales with the time covered."""
    if budget_left is None or budget_left < 0 or rate is None or rate <= 1:
        return None
    return round(budget_left * covered_ns / rate)


def check(
    database: Database, objective: Objective, time: TimeRange, exact: bool = True, most_explained: int = MAX_EXPLAINED
) -> list[RangeResult]:
    """The verdict on one range, with why each miss happened."""
    results, percentiles = _judged(database, objective, time, exact)
    entries = in_range(objective, results, judged_span(database, objective, time))
    for entry in [entry for entry in entries if entry["state"] == "missed"][:most_explained]:
        group, found = entry["group"], Misses()
        if not objective.of_flows and (group not in ("", OTHER_GROUPS) or not objective.by):
            bad_from_ms = limit_of(objective, percentiles, group)
            found = misses(database, objective.selection_of(group), time, blamed_metric(objective), bad_from_ms)
        entry["judged_share"] = found.judged_share
        entry["why"] = why_missed(objective, entry, found)
    return entries


def trend(database: Database, objective: Objective, time: TimeRange, group: str) -> Trend:
    """One group's burn rate over time. With `over`, also what each moment had left of the range's whole budget."""
    seen = judged_span(database, objective, time) or TimeRange(0, 0)
    bucket_s = bucket_size_s(seen.start_ns, seen.end_ns, MAX_POINTS, COARSE_SIZES_S)
    own = [count for count in counts(database, objective, time, bucket_s * 10**9) if count.group == group]
    budget = objective.allowed * sum(count.total for count in own)
    points: list[TrendPoint] = [
        {
            "t_ns": count.t_ns,
            "total": count.total,
            "bad": count.bad,
            "met": _met(objective, count.total, count.bad, count.bad <= round(objective.allowed * count.total, 6)),
            "burn_rate": burn_rate(objective, count.total, count.bad),
            "budget_left": 1 - spent / budget if objective.over_ns else None,
        }
        for count, spent in zip(own, accumulate(count.bad for count in own), strict=True)
    ]
    return {"bucket_s": bucket_s, "points": points}
