"""Reports on, checks and compares the figures that a load tool gave for whole runs. It works out no others."""

from collections.abc import Iterator, Sequence

from laggard.errors import LaggardError
from laggard.records.answers.changes import Verdict
from laggard.records.answers.objectives import State
from laggard.records.answers.own_figures import (
    OwnChange,
    OwnCheck,
    OwnComparison,
    OwnCounts,
    OwnReport,
    OwnResult,
    OwnRun,
)
from laggard.records.latency import METRICS, TITLES
from laggard.records.objectives import Objective
from laggard.records.outcomes import MATERIAL_SHARE, mostly_unfinished, unfinished_clause
from laggard.records.own_figures import MAX, MEDIAN, OnlySummary, OwnFigures, level_name
from laggard.records.selection import Selection
from laggard.records.summary import LEVELS
from laggard.reports.comparing.changes import TRIVIAL
from laggard.reports.comparing.verdict import TOO_BIG_TO_IGNORE
from laggard.reports.figures import MIN_BEYOND, enough_for, quantiles
from laggard.reports.timings.table import Timings
from laggard.runtime.units import duration

OWN_FIGURES = "These are the tool's own figures, since the file has no single requests."
FEWEST_COMPARED = 30
_NO_INTERVAL = (
    "A summary does not show how far its figures move by chance, so there is no interval, and no correction for a "
    f"different mix of requests. A percentile with enough requests is better or worse only if it moved "
    f"{TOO_BIG_TO_IGNORE:g}-fold, or if one side's median lies beyond the other's P90."
)


def for_causes(summary: OnlySummary) -> str:
    return f"For causes, {summary.fix}."


def report_on(summary: OnlySummary) -> OwnReport:
    runs: list[OwnRun] = [{"name": run.name, **_counts([run]), "latency_ms": _latencies(run)} for run in summary.runs]
    is_one = len(runs) == 1
    return {
        **_counts(summary.runs),
        "percentiles": "tool",
        "latency_ms": runs[0]["latency_ms"] if is_one else {},
        "runs": [] if is_one else runs,
        "run": runs[0]["name"] or None if is_one else None,
        "notes": summary.notes,
        "not_visible": [f"Single requests, and so causes. {for_causes(summary)}"],
    }


def finding_on(summary: OnlySummary) -> str:
    metric = next(each for each in ("e2e", "ttft", *METRICS) if any(each in run.latency_ms for run in summary.runs))
    runs = [run for run in summary.runs if metric in run.latency_ms]
    given = {percentile for run in runs for percentile in run.latency_ms[metric]}
    top = 99 if 99 in given else max(given - {MAX} or given)
    worst = max(runs, key=lambda run: run.latency_ms[metric].get(top, 0))
    levels = worst.latency_ms[metric]
    shown = [each for each in dict.fromkeys((top, MEDIAN)) if each in levels] or list(levels)[:1]
    figures = " and ".join(f"{level_name(each).upper()} is {duration(levels[each])}" for each in shown)
    said = [f"{TITLES[metric]}: {figures}.", OWN_FIGURES]
    if len(summary.runs) > 1:
        said.insert(0, f"Of {len(summary.runs)} runs, the slowest is `{worst.name}`.")
    total = _counts(summary.runs)
    completed, failed = total["requests"], total["failed"]
    if failed and completed is not None and failed > MATERIAL_SHARE * (completed + failed):
        said.insert(0, f"{unfinished_clause({'completed': completed, 'failed': failed})}.")
    return " ".join(said)


def _counts(runs: Sequence[OwnFigures]) -> OwnCounts:
    def total(counts: list[int | None]) -> int | None:
        return None if None in counts else sum(filter(None, counts))

    completed, failed = total([run.completed for run in runs]), total([run.failed for run in runs])
    return {"requests": completed, "failed": failed, "cancelled": None}


def _latencies(run: OwnFigures) -> dict[str, dict[str, float | None]]:
    """Of gaps and of TPOT the file does not say how many there were."""
    found: dict[str, dict[str, float | None]] = {}
    for metric in filter(run.latency_ms.__contains__, METRICS):
        levels = run.latency_ms[metric]
        found[metric] = {
            "count": None if metric in ("itl", "tpot") else run.completed,
            **dict.fromkeys((*LEVELS, "max")),
            **{level_name(percentile): ms for percentile, ms in sorted(levels.items())},
            "p99_over_p50": levels[99] / levels[MEDIAN] if {99, MEDIAN} <= levels.keys() else None,
        }
    return found


def check_of(summary: OnlySummary, objectives: Sequence[Objective]) -> OwnCheck:
    results = [_result(objective, run) for objective in objectives for run in summary.runs]
    passed, notes = all(each["state"] == "met" for each in results), [f"{OWN_FIGURES} {for_causes(summary)}"]
    return {
        "passed": passed,
        "complete": True,
        "percentiles": "tool",
        "objectives": results,
        "notes": notes + summary.notes,
    }


def _result(objective: Objective, run: OwnFigures) -> OwnResult:
    levels, percentile = run.latency_ms.get(objective.metric, {}), round(objective.level * 100, 9)
    is_whole = not objective.by and objective.selection == Selection()
    value = levels.get(percentile) if is_whole else None
    if value and objective.is_ratio:
        value = value / levels[MEDIAN] if MEDIAN in levels else None
    completed, failed = run.completed or 0, run.failed or 0
    note = f"{failed:,} requests failed, which counts as bad." if failed else ""
    state: State
    if is_whole and failed and round(failed / (failed + completed), 12) > objective.allowed:
        state = "missed"
    elif value is None:
        given = ", ".join(map(level_name, sorted(levels))) or "no percentile"
        lack = f"gives {given} of {objective.metric}" if is_whole else "cannot be divided with `by` or `where`"
        state, note = "not_measured", f"The summary {lack}, so this is not a pass."
    elif not objective.is_within(value):
        state = "missed"
    else:
        state = "unfinished" if failed and mostly_unfinished({"completed": completed, "failed": failed}) else "met"
        note += " With the slow ones, which a summary does not count, too many may be." if failed else ""
    is_few = run.completed is not None and objective.metric != "itl" and completed < enough_for(objective.level)
    return {
        "objective": objective.text,
        "metric": objective.metric,
        "level": objective.level,
        "run": run.name or None,
        "state": state,
        "too_few": is_few and value is not None,
        "unit": "ratio" if objective.is_ratio else "ms",
        "measured": value,
        "limit": objective.limit,
        "completed": run.completed,
        "failed": run.failed,
        "note": note,
    }


def comparison_of(before: Timings | OnlySummary, after: Timings | OnlySummary) -> OwnComparison:
    """Sweeps are compared run by run."""
    summaries = [side for side in (before, after) if isinstance(side, OnlySummary)]
    old, new = (
        side.runs if isinstance(side, OnlySummary) else [_like(side, summaries[0].runs[0])] for side in (before, after)
    )
    if max(len(old), len(new)) > 1 and [run.name for run in old] != [run.name for run in new]:
        raise LaggardError(
            f"the sides have different runs ({len(old)} and {len(new)}), and percentiles cannot be pooled; "
            "choose one on each side by adding ,run=N"
        )
    pairs = list(zip(old, new, strict=True))
    rows = [row for pair in pairs for row in _changes(*pair, name=pair[0].name if len(pairs) > 1 else None)]
    verdict, sentence = _verdict(rows, pairs)
    return {
        "verdict": verdict,
        "summary": f"{verdict.capitalize()}, by the tool's own figures: {sentence}",
        "percentiles": "tool",
        "complete": True,
        "before": _counts(old),
        "after": _counts(new),
        "metrics": rows,
        "notes": [
            _NO_INTERVAL,
            f"For intervals and causes, {summaries[0].fix}.",
            *(n for s in summaries for n in s.notes),
        ],
    }


def _like(timings: Timings, other: OwnFigures) -> OwnFigures:
    """The same percentiles, of single requests."""
    run = OwnFigures("", timings.outcomes.get("completed", 0), timings.outcomes.get("failed", 0))
    for metric, levels in other.latency_ms.items():
        if (values := timings.values(metric)).ms.size:
            found = quantiles(values.ms, [percentile / 100 for percentile in levels], values.times)
            run.latency_ms[metric] = {percentile: ms for percentile, ms in zip(levels, found, strict=True) if ms}
    return run


def _changes(before: OwnFigures, after: OwnFigures, name: str | None) -> Iterator[OwnChange]:
    count = min(before.completed or 0, after.completed or 0)
    for metric in METRICS:
        old, new = before.latency_ms.get(metric, {}), after.latency_ms.get(metric, {})
        for percentile in sorted(each for each in old.keys() & new.keys() if MEDIAN <= each < MAX):
            low, high = sorted((old, new), key=lambda levels: levels[percentile])
            tail_ms = min((ms for each, ms in low.items() if each >= 90), default=high[percentile])
            is_apart = percentile == MEDIAN and high[MEDIAN] > max(tail_ms, (1 + TRIVIAL) * low[MEDIAN])
            is_large = is_apart or high[percentile] >= TOO_BIG_TO_IGNORE * low[percentile]
            is_sure = is_large and count >= max(FEWEST_COMPARED, enough_for(percentile / 100))
            yield {
                "run": name,
                "metric": metric,
                "percentile": level_name(percentile),
                "before_ms": old[percentile],
                "after_ms": new[percentile],
                "change": new[percentile] / old[percentile] - 1,
                "change_interval_ms": None,
                "change_interval": None,
                "verdict": "inconclusive" if not is_sure else "worse" if high is new else "better",
            }


def _verdict(rows: list[OwnChange], pairs: list[tuple[OwnFigures, OwnFigures]]) -> tuple[Verdict, str]:
    """Percentiles leave failures out, and then look better."""
    rises = [(_failed_share(after) - _failed_share(before), before, after) for before, after in pairs]
    rise, before, after = max(rises, key=lambda each: each[0])
    failures = f"failures rose from {_failed_share(before):.1%} to {_failed_share(after):.1%} of requests."
    if rise > MATERIAL_SHARE and before.failed is not None and (after.failed or 0) >= 2 * before.failed + MIN_BEYOND:
        return "worse", failures
    if not rows:
        return "inconclusive", "the sides have no percentile in common."
    worse, better = ([row for row in rows if row["verdict"] == each] for each in ("worse", "better"))
    if worse:
        return ("mixed", f"{_moved(worse)}, but {_moved(better)}.") if better else ("worse", f"{_moved(worse)}.")
    if rise > MATERIAL_SHARE:
        return "inconclusive", failures
    if better and all(row["after_ms"] < TOO_BIG_TO_IGNORE * row["before_ms"] for row in rows):
        return "better", f"{_moved(better)}."
    if not any(row["change"] for row in rows):
        return "inconclusive", "they are the same."
    return (
        "inconclusive",
        f"{_moved([row for row in rows if row['change'] > 0] if better else rows)}, which may be chance.",
    )


def _failed_share(run: OwnFigures) -> float:
    return run.failed / (run.failed + (run.completed or 0)) if run.failed else 0


def _moved(rows: list[OwnChange]) -> str:
    row = max(rows, key=lambda row: max(row["after_ms"] / row["before_ms"], row["before_ms"] / row["after_ms"]))
    name = "end-to-end" if row["metric"] == "e2e" else row["metric"].upper()
    figures = f"from {duration(row['before_ms'])} to {duration(row['after_ms'])}"
    where = f" in run {row['run']}" if row["run"] else ""
    return f"{name} {row['percentile'].upper()} {'rose' if row['change'] > 0 else 'fell'} {figures}{where}"
