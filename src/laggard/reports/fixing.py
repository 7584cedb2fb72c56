"""Settles a report's advice: the headline's gets its number from a replay, and the rest must agree with it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from laggard.records.answers.blame import Why
from laggard.records.answers.replays import Fix
from laggard.records.answers.report import Headline, ReportBody, TailCause
from laggard.records.objectives import Objective
from laggard.reports.headline import headline
from laggard.reports.replay.advising import Complaint, can_mend, p99_under
from laggard.reports.tail.settling import go_one_way, has_room, heed_cache, put_number
from laggard.reports.wording import missed_objectives

FindFix = Callable[[Complaint], Fix | None]


def settled_headline(report: ReportBody, objectives: Sequence[Objective], find_fix: FindFix | None) -> Headline:
    """The headline with its final advice. The rest of the advice in `report` is changed in place to agree."""
    entries = _all_advice(report)
    for entry in entries:
        heed_cache(entry, has_room(report["load"] and report["load"]["kv_usage_peak"]))
    opening = headline(report)
    lead = [each for each in entries if (each["cause"], each["advice"]) == (opening["cause"], opening["fix"])][:1]
    fix = None
    if find_fix and lead and can_mend(lead[0]) and report["tail"] and report["tail"]["from_steps"]:
        complaint = _complaint(report, opening, lead[0]["cause"], objectives)
        fix = find_fix(complaint) if complaint else None
    for entry in entries:
        if fix and entry["cause"] == opening["cause"] and can_mend(entry):
            put_number(entry, fix)
    go_one_way([*lead, *entries], fix)
    return {**opening, "fix": lead[0]["advice"] if lead else opening["fix"], "replay": fix}


def _all_advice(report: ReportBody) -> list[Why | TailCause]:
    """The most pressing first."""
    tail = report["tail"]
    whys = [each["why"] for each in (*missed_objectives(report["objectives"]), *report["objectives"])]
    whys += [*tail["why"].values(), tail["widespread"]] if tail else []
    return [*filter(None, whys), *report["causes"]]


def _complaint(report: ReportBody, opening: Headline, cause: str, objectives: Sequence[Objective]) -> Complaint | None:
    if not (misses := missed_objectives(report["objectives"])):
        figures = report["latency_ms"].get(opening["metric"])
        if not figures or not figures["p99"]:
            return None
        return Complaint(cause, p99_under(opening["metric"], figures["p99"]), False, tuple(objectives))
    missed = next((each for each in objectives if each.text == misses[0]["objective"]), None)
    if not missed:
        return None
    group, others = misses[0]["group"], tuple(each for each in objectives if each != missed)
    target = replace(missed, by="", selection=missed.selection_of(group)) if group else missed
    return Complaint(cause, target, True, others)
