"""The report's first lines: what a tired person should know, and do."""

from laggard.diagnosis.causes import BY_NAME
from laggard.diagnosis.story import MIN_GAP_MS
from laggard.records.answers.figures import LEVEL_NAMES, Figures, Latencies
from laggard.records.answers.report import Headline, ReportBody, Tail, TailCause
from laggard.records.latency import PHASES
from laggard.records.outcomes import MATERIAL_SHARE, mostly_unfinished, unfinished, unfinished_clause
from laggard.records.summary import LEVELS
from laggard.records.verdicts import UNEXPLAINED
from laggard.reports.wording import attributed_tail, is_sole, lacking_sentences, named_culprits, unjudged_sentence
from laggard.runtime.units import duration

HIDDEN_STALL = 10  # Times the P99 of all gaps.
MIN_STALL_MS = 1000  # What a reader of the stream notices.
HAS_A_TAIL = 1.5  # P99 over P50.


def headline(report: ReportBody) -> Headline:
    sentences, to_fix = _finding(report)
    return {
        "finding": " ".join(filter(None, [lacking_sentences(report), *sentences])),
        "fix": to_fix["advice"] if to_fix else None,
        "cause": to_fix["cause"] if to_fix else None,
    }


def _finding(report: ReportBody) -> tuple[list[str], TailCause | None]:
    """Sentences, of which some may be empty, and the cause to fix first."""
    done, latency = report["requests"], report["latency_ms"]
    outcomes = {"completed": done, **{outcome: report[outcome] for outcome in ("failed", "cancelled", "running")}}
    if not any(outcomes.values()):
        return ["No requests in this range."], None
    if not done or 2 * report["failed"] >= sum(outcomes.values()):
        return [_without_times(report, outcomes)], None
    sentences = _not_completed(report, outcomes)
    if e2e := latency.get("e2e"):
        sentences += [_unjudged(report), _stall(latency), _p99(e2e)]
    elif ttft := latency.get("ttft"):
        sentences.append(f"TTFT P99 is {duration(ttft['p99'])}.")
    if (untimed := done - (e2e["count"] if e2e else 0)) >= done / 100 and report["percentiles"] == "exact":
        sentences.append(f"{untimed:,} of the {done:,} that count as completed have no end time: see the notes.")
    if not e2e:
        return sentences, None
    if not e2e["max"]:
        return [*sentences, "Every time is 0."], None
    if not (tail := attributed_tail(report)):
        return [*sentences, _phase(report)], None
    on_causes, to_fix = _causes(report, tail, stalled=bool(_stall(latency)))
    return sentences + on_causes, to_fix


def _without_times(report: ReportBody, outcomes: dict[str, int]) -> str:
    done, failed = outcomes["completed"], outcomes["failed"]
    others = f"{outcomes['cancelled']:,} were cancelled, {outcomes['running']:,} still run"
    if not done:
        return f"No request completed: {failed:,} failed{_why(report)}, {others}."
    besides = f", {others}" if unfinished(outcomes) > failed else ""
    return (
        f"This run failed: {failed:,} of {sum(outcomes.values()):,} requests ended in an error{_why(report)}{besides}. "
        f"Mend that first: the times of the {done:,} that completed say nothing of its speed."
    )


def _not_completed(report: ReportBody, outcomes: dict[str, int]) -> list[str]:
    if mostly_unfinished(outcomes):
        return [
            f"{unfinished_clause(outcomes)}.",
            f"What follows is only of the {outcomes['completed']:,} that completed, and may miss the slowest.",
        ]
    ended = outcomes["completed"] + outcomes["failed"] + outcomes["cancelled"]
    told = {"failed": f"failed{_why(report)}", "cancelled": "were cancelled"}
    return [
        f"{outcomes[outcome] / ended:.0%} of requests {words}."
        for outcome, words in told.items()
        if outcomes[outcome] >= MATERIAL_SHARE * ended
    ]


def _unjudged(report: ReportBody) -> str:
    if not (tail := report["tail"]):
        return "No request has a verdict, so no cause is named."
    return next(filter(None, (unjudged_sentence(tail, metric) for metric in tail["judged"])), "")


def _why(report: ReportBody) -> str:
    reason, count = next(iter(report["failures"].items()), ("", 0))
    if not reason or count <= report["failed"] / 2:
        return ""
    return f" (mostly {reason})" if count < report["failed"] else f" ({reason})"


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


def _p99(e2e: Figures) -> str:
    ratio = f", {e2e['p99_over_p50']:.1f}× the median" if e2e["p99_over_p50"] else ""
    rough = f" (rough: only {e2e['count']:,} completed)" if "p99" in e2e["too_few"] else ""
    return f"P99 is {duration(e2e['p99'])} end to end{ratio}{rough}."


def _causes(report: ReportBody, tail: Tail, stalled: bool) -> tuple[list[str], TailCause | None]:
    own = tail["own_shares"]["e2e"]
    named = [cause for cause in report["causes"] if cause["cause"] in BY_NAME]
    unexplained = next((cause["share"] for cause in report["causes"] if cause["cause"] == UNEXPLAINED), 0)
    main, at_first = next(iter(named), None), _first_token_cause(named, report["latency_ms"].get("ttft"))
    if own >= 0.5 and (not main or main["share"] < 0.25):
        main = next((cause for cause in named if stalled and cause["shares"].get("max_gap", 0) >= 0.5), None)
        sentences = [_why_it_stalled(main) if stalled else _own_work(report["latency_ms"]["e2e"], tail)]
    elif not main or main["share"] < unexplained / 2:
        said = f"{unexplained:.0%} of the slowest requests' time is unexplained: see what was not visible."
        sentences, main = [said] if tail["from_steps"] else [said, _phase(report)], None
    else:
        sentences = [f"The slowest lost {main['share']:.0%} of their time{_to(main, 'e2e')}; {_without(main)}."]
    if at_first and at_first is not main:
        ttft = duration(report["latency_ms"]["ttft"]["p99"])
        sentences.append(
            f"TTFT P99 is {ttft}, and {at_first['shares']['ttft']:.0%} of that goes{_to(at_first, 'ttft')}."
        )
    held = _held_output(named, report["latency_ms"].get("max_gap"))
    if held and held is not main:
        sentences.append(_why_it_stalled(held))
    return sentences, main or at_first or held


def _held_output(named: list[TailCause], gaps: Figures | None) -> TailCause | None:
    """A cause that shows only in the gaps, if it makes most of the longest and a reader would notice them."""
    if not gaps or gaps["p99"] < MIN_GAP_MS:
        return None
    in_gaps = (cause for cause in named if BY_NAME[cause["cause"]].shows_in == "max_gap")
    return next((cause for cause in in_gaps if cause["shares"].get("max_gap", 0) >= 0.5), None)


def _first_token_cause(named: list[TailCause], ttft: Figures | None) -> TailCause | None:
    worst = max(named, key=lambda cause: cause["shares"].get("ttft", 0), default=None)
    if not worst or not ttft or "ttft" not in worst["shares"]:
        return None
    if BY_NAME[worst["cause"]].shows_in == "ttft":
        return worst
    return worst if worst["shares"].get("ttft", 0) >= 0.5 and (ttft["p99_over_p50"] or 0) >= HAS_A_TAIL else None


def _without(cause: TailCause) -> str:
    if (without_ms := cause["p99_without_ms"].get("e2e")) is None:
        return "too many slow requests have no verdict to tell what P99 would be without it"
    culprits = cause["culprits_by_latency"]["e2e"]
    what = "it" if not culprits or is_sole(culprits, cause["share"]) else "all of it,"
    return f"without {what} P99 would be about {duration(without_ms)}"


def _to(cause: TailCause, metric: str) -> str:
    named = named_culprits(cause["culprits_by_latency"][metric], cause["shares"][metric])
    who = f" ({named})" if named else ""
    return f"{', by inference,' if cause['basis'] == 'inferred' else ''} to {BY_NAME[cause['cause']].title}{who}"


def _why_it_stalled(cause: TailCause | None) -> str:
    if cause is None:
        return "Nothing here shows why they stalled: see what was not visible."
    return f"Of the longest gaps, {cause['shares']['max_gap']:.0%} goes{_to(cause, 'max_gap')}."


def _own_work(e2e: Figures, tail: Tail) -> str:
    own = tail["own_shares"]["e2e"]
    if (e2e["p99_over_p50"] or 0) >= HAS_A_TAIL and tail["follows"] == "lengths":
        return f"The slowest requests are mostly just the largest: {own:.0%} of their time is their own work."
    return f"No cause stands out: {own:.0%} of the slowest requests' time is their own work."


def _phase(report: ReportBody) -> str:
    means = report["tail_mean_ms"]
    phase = max((name for name in PHASES if name in means), key=means.__getitem__, default=None)
    if not phase or not means["e2e"]:
        return ""
    return f"The slowest spent {means[phase] / means['e2e']:.0%} of their time in {phase}."
