"""Reads a command's files into timings, and into a sample of verdicts."""

import numpy as np

from laggard.cli.files import Files
from laggard.diagnosis.arrays import floats
from laggard.records.rows import TABLES, Request, Verdict
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.reports.runs import verdicts_on
from laggard.reports.sample import ALL_UP_TO, SLOWEST_KEPT, reweighted, thinned
from laggard.reports.timings.gather import Gatherer
from laggard.reports.timings.table import Limits, Timings


def timings_of_files(
    files: Files, time: TimeRange, selection: Selection, limits: Limits, diagnose_up_to: int
) -> tuple[Timings, list[tuple[Verdict, int]]]:
    """Past `diagnose_up_to` requests without a verdict, only the tail and a sample are diagnosed. With 0, none is."""
    gatherer, verdicts, seen = Gatherer(limits), list[tuple[Verdict, int]](), 0
    for evidence, chosen in files._replace(selection=selection).parts(time):
        gatherer.add(chosen.requests, chosen.traces)
        completed = [request for request in chosen.requests if request.outcome == "completed"]
        if not (diagnose_up_to and completed):
            continue
        stored, unjudged = evidence.stored_verdicts(completed)
        seen += len(unjudged)
        picked = _tail_and_sample(unjudged) if unjudged and seen > diagnose_up_to else [(each, 1) for each in unjudged]
        weights = {(request.end_ns, request.id): weight for request, weight in picked}
        if len(verdicts) > ALL_UP_TO:
            verdicts = thinned(verdicts, ALL_UP_TO)
        judged = stored + verdicts_on(evidence, [request for request, _ in picked], files.progress)
        judged.sort(key=TABLES["verdicts"].identity)
        verdicts += [(verdict, weights.get((verdict.end_ns, verdict.id), 1)) for verdict in judged]
    files.say_notes()
    return gatherer.timings(), verdicts


def _tail_and_sample(requests: list[Request]) -> list[tuple[Request, int]]:
    figures = [
        floats(each.end_ns - each.start_ns for each in requests),
        floats(each.first_chunk_ns and each.first_chunk_ns - each.start_ns for each in requests),
        floats(each.max_gap_ns for each in requests),
    ]
    weights = reweighted(figures, np.ones(len(requests)), SLOWEST_KEPT // 2)
    return [(requests[index], int(weights[index])) for index in np.flatnonzero(weights)]
