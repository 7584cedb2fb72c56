"""The report's first lines: what is missed, why and who, and what to set."""

from typing import NamedTuple

from laggard.diagnosis.causes import BY_NAME
from laggard.diagnosis.story import MIN_GAP_MS
from laggard.records.answers.blame import Why
from laggard.records.answers.figures import LEVEL_NAMES, Latencies
from laggard.records.answers.objectives import ReportedResult, outcomes_of
from laggard.records.answers.report import Headline, ReportBody, Tail
from laggard.records.latency import PHASES, percentile_title
from laggard.records.objectives import tail_of
from laggard.records.outcomes import MATERIAL_SHARE, mostly_unfinished, unfinished, unfinished_clause
from laggard.records.summary import LEVELS
from laggard.records.verdicts import DIVIDED, NEARLY_ALL_JUDGED, OWN_WORK, UNEXPLAINED
from laggard.reports.figures import MIN_BEYOND
from laggard.reports.tail.pools import pools_sentence
from laggard.reports.wording import (
    attributed_tail,
    lacking_sentences,
    missed_objectives,
    objective_name,
    things_counted,
    unjudged_sentence,
    why_clause,
)
from laggard.runtime.config.objectives import amount, share
from laggard.runtime.units import capital, duration, several, time_of_day

HIDDEN_STALL = 10  # Times the P99 of all gaps.
MIN_STALL_MS = 1000  # What a reader of the stream notices.
HAS_A_TAIL = 1.5  # P99 over P50.
LONG_TAIL = 3  # The same, for a first token or a gap. Sharing an engine always stretches those somewhat.
MAX_MISSES_TOLD = 2
_UNSERVED = {"failed": "failed", "cancelled": "were cancelled", "running": "are still running"}


class _Finding(NamedTuple):
    missed: str
    metric: str = "e2e"
    told: str = ""  # Why, in words.
    why: Why | None = None
    also: tuple[str, ...] = ()


def headline(report: ReportBody) -> Headline:
    outcomes = {"completed": report["requests"]} | {name: report[name] for name in ("failed", "cancelled", "running")}
    warnings, misses = [lacking_sentences(report)], missed_objectives(report["objectives"])
    title, has_times = "", False
    if not any(outcomes.values()) and not misses:
        found = _Finding("No requests in this range.")
    elif any(outcomes.values()) and (not report["requests"] or 2 * report["failed"] >= sum(outcomes.values())):
        found = _Finding(_without_times(report, outcomes))
    else:
        warnings += _of_partial_data(report, outcomes, misses)
        title, found = ("Missed", _of_objectives(report, misses)) if misses else ("Worst", _of_worst_tail(report))
        has_times = True
        if pools := pools_sentence(report["tail"]["pools"] if report["tail"] else {}):
            found = found._replace(also=(pools, *found.also))
    is_met = not misses and any(each["state"] == "met" for each in report["objectives"])
    if report["objectives"] and not misses and has_times:
        title, found = "Met" if is_met else title, found._replace(missed=f"{_none_missed(report)} {found.missed}")
    warning, why = " ".join(filter(None, warnings)), found.why
    opening = f"Missed: {found.missed}" if title == "Missed" else found.missed
    return {
        "warning": warning or None,
        "state": "missed" if misses else "met" if is_met else None,
        "title": title or None,
        "missed": found.missed,
        "why": found.told or None,
        "fix": what_to_set(why, report["tail"]) if why else None,
        "replay": None,
        "also": list(found.also),
        "metric": found.metric,
        "cause": why["cause"] if why and why["cause"] in BY_NAME else None,
        "culprits": why["culprits"] if why else [],
        "finding": " ".join(filter(None, [warning, opening, found.told, *found.also])),
    }


def what_to_set(why: Why, tail: Tail | None) -> str:
    """The third line, and an alert's advice."""
    return tail["to_explain"] if tail and why["cause"] == UNEXPLAINED else why["advice"]


def _of_objectives(report: ReportBody, misses: list[ReportedResult]) -> _Finding:
    first, *others = misses
    named = "; ".join(map(_miss, misses[:MAX_MISSES_TOLD]))
    more = f"; and {len(misses) - MAX_MISSES_TOLD:,} more" if len(misses) > MAX_MISSES_TOLD else ""
    why, told, also = first["why"], _why_missed(report, first), []
    for other in others[:1]:
        if (its := other["why"]) and its["cause"] in BY_NAME and not (why and its["cause"] == why["cause"]):
            also.append(f"Those that missed {objective_name(other)} lost {why_clause(its, 'of that time')}.")
    if first["from_ns"]:
        also.append(_of_whole_range(report, first))
    return _Finding(f"{named}{more}.", tail_of(first["metric"]), told, why, tuple(also))


def _of_whole_range(report: ReportBody, result: ReportedResult) -> str:
    """For an objective that was judged on its alert's time. The range's tail may be that of another incident."""
    tail, said = attributed_tail(report), "All other figures are of the whole range"
    its = tail["why"].get(tail_of(result["metric"])) if tail else None
    if its and its["cause"] in BY_NAME and not (result["why"] and result["why"]["cause"] == its["cause"]):
        return f"{said}, whose slowest requests lost {why_clause(its, 'of their time')}."
    return f"{said}."


def _miss(result: ReportedResult) -> str:
    if result["state"] == "unfinished":
        return f"{objective_name(result)} ({unfinished_clause(outcomes_of(result))})"
    facts = [] if result["measured"] is None else [f"measured {amount(result['measured'], result['unit'])}"]
    bad = f"{share(result['bad'] / result['total'])} of {things_counted(result['metric'])} miss it"
    if from_ns := result["from_ns"]:
        began, until_ns = time_of_day(from_ns), result["until_ns"]
        bad += f" from {began} to {time_of_day(until_ns)}" if until_ns else f" since {began}"
    return f"{objective_name(result)} ({', '.join([*facts, bad])})"


def _why_missed(report: ReportBody, result: ReportedResult) -> str:
    if not (why := result["why"]):
        routes = [each for each in report["flows"] if result["by"] != "route" or each["route"] == result["group"]]
        if result["metric"].startswith("flow") and routes:
            return routes[0]["sentence"]
        return f"No cause is known. {_phase(report)}".strip()
    if why["cause"] in _UNSERVED:
        reason = f" ({why['culprit']})" if why["culprit"] else ""
        return f"{why['share']:.0%} of those that missed it {_UNSERVED[why['cause']]}{reason}."
    if why["cause"] == OWN_WORK:
        return f"No cause stands out: {why['share']:.0%} of the slow requests' time is their own work."
    return _told(report, why, "They")


def _none_missed(report: ReportBody) -> str:
    states: dict[str, list[str]] = {}
    for result in report["objectives"]:
        states.setdefault(result["objective"], []).append(result["state"])
    met = [name for name, own in states.items() if "met" in own]
    said = [f"{met[0]} is met." if len(met) == 1 else f"{len(met)} objectives are met."] if met else []
    if unjudged := len(states) - len(met):
        said.append(f"{several(unjudged, 'objective')} cannot be judged on these requests.")
    return " ".join(said)


def _of_worst_tail(report: ReportBody) -> _Finding:
    latency, tail = report["latency_ms"], attributed_tail(report)
    if "e2e" not in latency:
        return _Finding(_p99(latency, "ttft") if "ttft" in latency else "No request has a time.", "ttft")
    if not latency["e2e"]["max"]:
        return _Finding("Every time is 0.")
    whys, stall = tail["why"] if tail else {}, _stall(latency)
    metric, *others = _bad_tails(latency, whys) or ["e2e"]
    missed = stall if stall and metric == "max_gap" else _p99(latency, metric)
    also = [stall] if stall and metric != "max_gap" else []
    if not tail or not (why := whys.get(metric)):
        return _Finding(missed, metric, _phase(report), None, tuple(also))
    told_of = {why["cause"], why["behind"] and why["behind"]["cause"], OWN_WORK, UNEXPLAINED}
    for name in [name for name in others if name in whys and whys[name]["cause"] not in told_of][:1]:
        also = [f"{_p99_title(name)} is {duration(latency[name]['p99'])}, and loses {why_clause(whys[name])}."]
        told_of.add(whys[name]["cause"])
    told = _own_work(report, why) if why["cause"] == OWN_WORK else _told(report, why, "The slowest")
    if (wide := tail["widespread"]) and wide["cause"] not in told_of:
        said = f"{several(wide['requests'], 'request')} lost {why_clause(wide, 'of their time')}."
        # So small a tail may be one long request, which says little of what the others met.
        if why["cause"] == OWN_WORK or (tail["requests"] < MIN_BEYOND and metric == "e2e" and _is_ordinary(why)):
            return _Finding(missed, metric, said, wide, (told, *also))
        also.append(said)
    return _Finding(missed, metric, told, None if why["cause"] == OWN_WORK else why, tuple(also))


def _bad_tails(latency: Latencies, whys: dict[str, Why]) -> list[str]:
    """The furthest from its median first. An unexplained one gives way to one of about its size that has a cause."""
    bad = [name for name in whys or DIVIDED if name in latency and _is_bad(latency, name, whys.get(name))]
    named = [name for name in bad if name in whys and whys[name]["cause"] in BY_NAME]
    named_ms = max((latency[name]["p99"] for name in named), default=0)

    def rank(name: str) -> tuple[bool, float]:
        return name not in named and latency[name]["p99"] <= 2 * named_ms, -_spread(latency, name)

    return sorted(bad, key=rank)


def _is_ordinary(why: Why) -> bool:
    return why["cause"] not in BY_NAME or (BY_NAME[why["cause"]].follows == "load" and not why["culprits"])


def _spread(latency: Latencies, metric: str) -> float:
    """One long gap in a few streams lies beyond even their P99."""
    figures = latency[metric]
    high_ms = figures["max"] if metric == "max_gap" and _stall(latency) else figures["p99"]
    return high_ms / figures["p50"] if figures["p50"] else 1


def _is_bad(latency: Latencies, metric: str, why: Why | None) -> bool:
    """Whether a user would notice this latency's tail, and it is more than the requests' own work."""
    figures = latency[metric]
    if metric == "max_gap" and _stall(latency):
        return True
    if why and why["cause"] == OWN_WORK:
        return False
    if metric == "e2e":
        return True
    # Held output and a standing queue hit every request alike, the median too.
    if why and why["cause"] in BY_NAME:
        is_held = BY_NAME[why["cause"]].shows_in == metric
        if why["share"] * figures["p99"] >= (MIN_GAP_MS if is_held else MIN_STALL_MS):
            return True
    return figures["p99"] - figures["p50"] >= MIN_GAP_MS and _spread(latency, metric) >= LONG_TAIL


def _p99(latency: Latencies, metric: str) -> str:
    figures = latency[metric]
    ratio = f", {figures['p99_over_p50']:.1f}× the median" if figures["p99_over_p50"] else ""
    rough = f" (rough: only {figures['count']:,} completed)" if "p99" in figures["too_few"] else ""
    return f"{_p99_title(metric)} is {duration(figures['p99'])}{ratio}{rough}."


def _p99_title(metric: str) -> str:
    return capital(percentile_title(metric, "p99"))


def _stall(latency: Latencies) -> str:
    """One long gap in each of many streams is still under 1% of all gaps."""
    if "itl" not in latency or "max_gap" not in latency:
        return ""
    longest, least_ms = latency["max_gap"], max(HIDDEN_STALL * latency["itl"]["p99"], MIN_STALL_MS)
    if longest["max"] < least_ms:
        return ""
    level = next((name for name in LEVEL_NAMES if longest[name] >= least_ms and name not in longest["too_few"]), None)
    many = f", and {100 - 100 * LEVELS[level]:.2g}% of them for {duration(longest[level])} or more" if level else ""
    hidden = f"which the ITL P99 of {duration(latency['itl']['p99'])} hides"
    return f"Streams stalled for up to {duration(longest['max'])}{many}, {hidden}."


def _told(report: ReportBody, why: Why, they: str) -> str:
    if why["cause"] != UNEXPLAINED:
        return f"{they} lost {why_clause(why, 'of that time')}."
    where = "" if report["tail"] and report["tail"]["from_steps"] else _phase(report)
    return f"{why['share']:.0%} of that time is unexplained. {where}".strip()


def _own_work(report: ReportBody, why: Why) -> str:
    tail = report["tail"]
    if _spread(report["latency_ms"], "e2e") >= HAS_A_TAIL and tail and tail["follows"] == "lengths":
        return f"The slowest requests are mostly just the largest: {why['share']:.0%} of their time is their own work."
    return f"No cause stands out: {why['share']:.0%} of the slowest requests' time is their own work."


def _phase(report: ReportBody) -> str:
    means = report["tail_mean_ms"]
    phase = max((name for name in PHASES if name in means), key=means.__getitem__, default=None)
    if not phase or not means["e2e"]:
        return ""
    return f"The slowest requests spent {means[phase] / means['e2e']:.0%} of their time in {phase}."


def _without_times(report: ReportBody, outcomes: dict[str, int]) -> str:
    done, failed = outcomes["completed"], outcomes["failed"]
    others = f"{outcomes['cancelled']:,} were cancelled, {outcomes['running']:,} still run"
    if not done:
        return f"No request completed: {failed:,} failed{_reason(report)}, {others}."
    besides = f", {others}" if unfinished(outcomes) > failed else ""
    return (
        f"This run failed: {failed:,} of {sum(outcomes.values()):,} requests ended in an error{_reason(report)}"
        f"{besides}. Mend that first: the times of the {done:,} that completed say nothing of its speed."
    )


def _of_partial_data(report: ReportBody, outcomes: dict[str, int], misses: list[ReportedResult]) -> list[str]:
    """Sentences, of which some may be empty."""
    if not (done := outcomes["completed"]):
        return []
    sentences, e2e = _not_completed(report, outcomes), report["latency_ms"].get("e2e")
    if misses and (judged := misses[0]["judged_share"]) is not None:  # The cause is then of those, and not of the tail.
        if judged < NEARLY_ALL_JUDGED:
            sentences.append(f"{1 - judged:.0%} of the requests that broke the limit have no verdict yet.")
    elif e2e and (tail := report["tail"]):
        sentences.append(next(filter(None, (unjudged_sentence(tail, metric) for metric in tail["judged"])), ""))
    elif e2e:
        sentences.append("No request has a verdict, so no cause is named.")
    if (untimed := done - (e2e["count"] if e2e else 0)) >= done / 100 and report["percentiles"] == "exact":
        sentences.append(f"{untimed:,} of the {done:,} that count as completed have no end time: see the notes.")
    return sentences


def _not_completed(report: ReportBody, outcomes: dict[str, int]) -> list[str]:
    if mostly_unfinished(outcomes):
        return [
            f"{unfinished_clause(outcomes)}.",
            f"What follows is only of the {outcomes['completed']:,} that completed, and may miss the slowest.",
        ]
    ended = outcomes["completed"] + outcomes["failed"] + outcomes["cancelled"]
    told = {"failed": f"failed{_reason(report)}", "cancelled": "were cancelled"}
    return [
        f"{outcomes[outcome] / ended:.0%} of requests {words}."
        for outcome, words in told.items()
        if outcomes[outcome] >= MATERIAL_SHARE * ended
    ]


def _reason(report: ReportBody) -> str:
    reason, count = next(iter(report["failures"].items()), ("", 0))
    if not reason or count <= report["failed"] / 2:
        return ""
    return f" (mostly {reason})" if count < report["failed"] else f" ({reason})"
