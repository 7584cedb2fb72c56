"""Reads a command's files into a report or into timings, with verdicts on all requests or on a sample."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any

from laggard.cli.files.opening import Files
from laggard.diagnosis import story
from laggard.diagnosis.blocks import ColumnRecords, RecordBlock
from laggard.diagnosis.columns import Columns, in_time_order
from laggard.diagnosis.replay import sample
from laggard.files.file import Progress
from laggard.files.load import describe_files
from laggard.records.answers.objectives import ReportedResult
from laggard.records.answers.request import Explanation
from laggard.records.objectives import Objective, narrowed
from laggard.records.outcomes import lost_requests
from laggard.records.rows import TABLES, Records, Request, Verdict
from laggard.records.selection import Selection
from laggard.records.summary import ALL_UP_TO, Summary, TimeRange
from laggard.reports.changes import setup_of
from laggard.reports.objectives.of_files import ObjectiveTally
from laggard.reports.of_files.columns import Scratch
from laggard.reports.of_files.engines import LifeTally
from laggard.reports.of_files.summary import SummaryTally, report_of_files, selected, verdicts_on
from laggard.reports.of_files.tallies import gpus_over_time, requests_over_time
from laggard.reports.page import Findings
from laggard.reports.replay.advising import SAMPLE_LIMITS, engines_of, find_fix
from laggard.reports.report import reword_finding
from laggard.reports.sample import SLOWEST_KEPT, Sampler, Weights, compact, tail_and_sample, thinned
from laggard.reports.timings.gather import TimingsBuilder
from laggard.reports.timings.table import Limits, Timings
from laggard.reports.wording import SLOWEST_TOLD

RUN_VERDICTS = 4000  # The most that are kept for each run before they are thinned.
_ONLY_GPUS = "These files hold GPU readings and no requests; add the run's result file for latency."
RECORDED_GAPS = 150_000  # Comparing takes 200 bytes for each, so more would be most of a recording's memory.
_DETAIL = [each.name for each in fields(Verdict) if each.name.startswith(("cause_", "behind", "culprit_"))]
_NO_DETAIL: dict[str, Any] = {name: [] for name in _DETAIL if name != "cause_ms"}


def findings_of_files(
    files: Files, time: TimeRange, objectives: Sequence[Objective], over_time: bool
) -> tuple[Findings, list[int]]:
    """Also returns when each block's first and last requests ended, in the range or not. `over_time` is for a page."""
    runs, ends, sampler = files.inputs.runs, list[int](), Sampler(may_pass_over=not files.inputs.folders)
    engines = engines_of(files.selection)
    # A replay of this sample puts a number in the advice. It needs steps, which only a recording has.
    traffic = sample.SampleBuilder(time.end_ns, *SAMPLE_LIMITS) if files.inputs.folders else None
    with Scratch() as scratch:
        pooled = SummaryTally(scratch, over_time=over_time)
        gates = [ObjectiveTally(own, scratch) for each in objectives if (own := narrowed(each, files.selection))]
        by_run: defaultdict[str, SummaryTally] = defaultdict(lambda: SummaryTally(scratch, RUN_VERDICTS))
        for block, load in files._replace(selection=engines).column_parts(time):
            chosen = load if files.selection == engines else ColumnRecords.of(selected(load.records, files.selection))
            if (ends_ns := block.rows.requests.ints("end_ns")).size:
                ends += int(ends_ns.min()), int(ends_ns.max())
            if traffic:
                traffic.take(block, load.records)
            completed = chosen.requests.take(chosen.requests.equal("outcome", "completed"))
            stored, unjudged = _stored_verdicts(block, completed)
            if (picked := sampler.pick(block, unjudged)) is None:
                picked = []
                pooled.let_last_verdicts_stand_for(len(unjudged))
            # The count of lines says more of a large log than the count within one block's sample.
            progress = files.progress if len(picked) == sampler.seen else lambda _: None
            verdicts, weights = _judged(block, stored, picked, progress)
            pooled.add(ColumnRecords(chosen.requests, replace(chosen.others, verdicts=verdicts)), weights)
            for gate in gates:  # The verdicts that were just made need not be made again.
                rows = replace(block.rows, others=replace(block.rows.others, verdicts=verdicts))
                gate.add(replace(block, rows=rows), chosen.records)
            if runs.names and files.run is None:
                for name, part in runs.split(replace(chosen.records, verdicts=verdicts)).items():
                    by_run[name].add(ColumnRecords.of(part), weights)
        pooled.add(ColumnRecords.of(Records(verdicts=list(sampler.verdicts_put_off()))), {})
        files.progress("working out percentiles")
        summary = pooled.summary()
        of_runs = {name: by_run[name].summary() for name in runs.names if name in by_run}
        files_read = describe_files(files.inputs)
        results: list[ReportedResult] = [
            {**entry, "from_ns": None, "until_ns": None} for gate in gates for entry in gate.entries()
        ]
        run = files.run and runs.find(files.run)
        fix = partial(find_fix, traffic.sample, files.selection) if traffic else None
        report = report_of_files(summary, of_runs, files_read, run, results, objectives, fix)
        if summary.gpus and not ends:
            reword_finding(report, _ONLY_GPUS)
        one_clock = summary.clocks == {"epoch"} or (summary.clocks == {"relative"} and not report["runs"])
        timeline = requests_over_time((one_clock and pooled.latency.by_end) or [], scratch)
        return Findings(report, _slowest(summary), timeline, gpus_over_time(list(pooled.gpus.values()))), ends


def _stored_verdicts(block: RecordBlock, requests: Columns[Request]) -> tuple[list[Verdict], Columns[Request]]:
    if not block.rows.others.verdicts:  # A log has none, so its requests need not become objects.
        return [], requests
    stored, unjudged = block.stored_verdicts(list(in_time_order(requests)))
    return stored, Columns.of(unjudged)


def _slowest(summary: Summary) -> list[Explanation]:
    verdicts = sorted((verdict for verdict, _ in summary.verdicts), key=lambda each: (-each.latency_ms, each.id))
    return [story.explain(verdict) for verdict in verdicts[:SLOWEST_TOLD] if verdict.latency_ms]


def timings_of_files(
    files: Files, time: TimeRange, selection: Selection, limits: Limits, diagnose_up_to: int, in_detail: bool = False
) -> tuple[Timings, list[tuple[Verdict, int]]]:
    """Past `diagnose_up_to` requests without a verdict, only the tail and a sample are diagnosed. With 0, none is.

    Unless `in_detail`, a verdict keeps only its times and those of its causes.
    """
    if files.inputs.folders:
        limits = limits._replace(gaps=min(limits.gaps, RECORDED_GAPS))
    builder, verdicts, seen = TimingsBuilder(limits), list[tuple[Verdict, int]](), 0
    dropped, lives = 0, LifeTally()
    for evidence, chosen in files._replace(selection=selection).parts(time):
        dropped += lost_requests(chosen.drops)
        lives.add([row for row in chosen.processes if time.holds(row.t_ns)])
        # A collector compares the sketches of gaps, and its export must come to the same verdict.
        builder.add(chosen.requests, [] if evidence.rows.others.verdicts else chosen.traces)
        completed = [request for request in chosen.requests if request.outcome == "completed"]
        if not (diagnose_up_to and completed):
            continue
        stored, unjudged = evidence.stored_verdicts(completed)
        seen += len(unjudged)
        picked = [(request, 1) for request in unjudged]
        if unjudged and seen > diagnose_up_to:
            picked = tail_and_sample(Columns.of(unjudged), SLOWEST_KEPT // 2)
        if len(verdicts) > ALL_UP_TO:
            verdicts = thinned(verdicts, ALL_UP_TO)
        judged, weights = _judged(evidence, stored, picked, files.progress)
        judged = judged if in_detail else [replace(verdict, **_NO_DETAIL) for verdict in judged]
        verdicts += [(compact(verdict), weights.get((verdict.end_ns, verdict.id), 1)) for verdict in judged]
    files.say_notes()
    return replace(builder.timings(), dropped=dropped, setup=setup_of(lives.lives(), selection)), verdicts


def _judged(
    block: RecordBlock, stored: list[Verdict], picked: list[tuple[Request, int]], progress: Progress
) -> tuple[list[Verdict], Weights]:
    """The stored verdicts and new ones on the picked requests, in order."""
    verdicts = stored + verdicts_on(block, [request for request, _ in picked], progress)
    weights = {(request.end_ns, request.id): weight for request, weight in picked}
    return sorted(verdicts, key=TABLES["verdicts"].identity), weights
