"""Reads a command's files into timings, and into a sample of verdicts."""

from dataclasses import fields, replace
from typing import Any

from laggard.cli.files.opening import Files
from laggard.records.outcomes import lost_requests
from laggard.records.rows import TABLES, Verdict
from laggard.records.selection import Selection
from laggard.records.summary import ALL_UP_TO, TimeRange
from laggard.reports.of_files.summary import verdicts_on
from laggard.reports.sample import SLOWEST_KEPT, compact, tail_and_sample, thinned
from laggard.reports.timings.gather import Gatherer
from laggard.reports.timings.table import Limits, Timings

RECORDED_GAPS = 150_000  # Comparing takes 200 bytes for each, so more would be most of a recording's memory.
_DETAIL = [each.name for each in fields(Verdict) if each.name.startswith(("cause_", "behind", "culprit_"))]
_NO_DETAIL: dict[str, Any] = {name: [] for name in _DETAIL if name != "cause_ms"}


def timings_of_files(
    files: Files, time: TimeRange, selection: Selection, limits: Limits, diagnose_up_to: int, in_detail: bool = False
) -> tuple[Timings, list[tuple[Verdict, int]]]:
    """Past `diagnose_up_to` requests without a verdict, only the tail and a sample are diagnosed. With 0, none is.

    Unless `in_detail`, a verdict keeps only its times and those of its causes.
    """
    if files.inputs.folders:
        limits = limits._replace(gaps=min(limits.gaps, RECORDED_GAPS))
    gatherer, verdicts, seen = Gatherer(limits), list[tuple[Verdict, int]](), 0
    dropped = 0
    for evidence, chosen in files._replace(selection=selection).parts(time):
        dropped += lost_requests(chosen.drops)
        # A collector compares the sketches of gaps, and its export must come to the same verdict.
        gatherer.add(chosen.requests, [] if evidence.records.verdicts else chosen.traces)
        completed = [request for request in chosen.requests if request.outcome == "completed"]
        if not (diagnose_up_to and completed):
            continue
        stored, unjudged = evidence.stored_verdicts(completed)
        seen += len(unjudged)
        picked = [(request, 1) for request in unjudged]
        if unjudged and seen > diagnose_up_to:
            picked = tail_and_sample(unjudged, SLOWEST_KEPT // 2)
        weights = {(request.end_ns, request.id): weight for request, weight in picked}
        if len(verdicts) > ALL_UP_TO:
            verdicts = thinned(verdicts, ALL_UP_TO)
        judged = stored + verdicts_on(evidence, [request for request, _ in picked], files.progress)
        judged = judged if in_detail else [replace(verdict, **_NO_DETAIL) for verdict in judged]
        judged.sort(key=TABLES["verdicts"].identity)
        verdicts += [(compact(verdict), weights.get((verdict.end_ns, verdict.id), 1)) for verdict in judged]
    files.say_notes()
    return replace(gatherer.timings(), dropped=dropped), verdicts
