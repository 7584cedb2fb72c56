"""Reads a command's files into a report."""

from collections import defaultdict
from dataclasses import replace

from laggard.cli.files.opening import Files
from laggard.diagnosis import story
from laggard.files.load import describe_files
from laggard.records.answers.request import Explanation
from laggard.records.rows import TABLES
from laggard.records.summary import Summary, TimeRange
from laggard.reports.of_files.columns import Scratch
from laggard.reports.of_files.summary import SummaryTally, report_of_files, verdicts_on
from laggard.reports.of_files.tallies import gpus_over_time, requests_over_time
from laggard.reports.page import Findings
from laggard.reports.report import reword_finding
from laggard.reports.sample import Sampler
from laggard.reports.wording import SLOWEST_TOLD

RUN_VERDICTS = 4000  # Of a run that spans several blocks.
_ONLY_GPUS = "These files hold GPU readings and no requests; add the run's result file for latency."


def findings_of_files(files: Files, time: TimeRange) -> tuple[Findings, list[int]]:
    """With the first and last end of a request in each block, in the range or not."""
    runs, ends, sampler = files.inputs.runs, [], Sampler(may_pass_over=not files.inputs.folders)
    with Scratch() as scratch:
        pooled = SummaryTally(scratch)
        by_run: defaultdict[str, SummaryTally] = defaultdict(lambda: SummaryTally(scratch, RUN_VERDICTS))
        for evidence, chosen in files.parts(time):
            ends += [request.end_ns for request in evidence.records.requests[:1] + evidence.records.requests[-1:]]
            completed = [request for request in chosen.requests if request.outcome == "completed"]
            stored, unjudged = evidence.stored_verdicts(completed)
            if (picked := sampler.pick(unjudged)) is None:
                picked = []
                pooled.let_last_verdicts_stand_for(len(unjudged))
            weights = {(request.end_ns, request.id): weight for request, weight in picked}
            # The count of lines says more of a large log than the count within one block's sample.
            progress = files.progress if len(picked) == sampler.seen else lambda _: None
            verdicts = stored + verdicts_on(evidence, [request for request, _ in picked], progress)
            chosen = replace(chosen, verdicts=sorted(verdicts, key=TABLES["verdicts"].identity))
            pooled.add(chosen, weights)
            if runs.names and files.run is None:
                for name, part in runs.split(chosen).items():
                    by_run[name].add(part, weights)
        files.progress("working out percentiles")
        summary = pooled.summary()
        of_runs = {name: by_run[name].summary() for name in runs.names if name in by_run}
        files_read = describe_files(files.inputs)
        report = report_of_files(summary, of_runs, files_read, files.run and runs.find(files.run))
        if summary.gpus and not ends:
            reword_finding(report, _ONLY_GPUS)
        one_clock = summary.clocks == {"epoch"} or (summary.clocks == {"relative"} and not report["runs"])
        timeline = requests_over_time(pooled.latency.by_end if one_clock else [], scratch)
        return Findings(report, _slowest(summary), timeline, gpus_over_time(list(pooled.gpus.values()))), ends


def _slowest(summary: Summary) -> list[Explanation]:
    verdicts = sorted((verdict for verdict, _ in summary.verdicts), key=lambda each: (-each.latency_ms, each.id))
    return [story.explain(verdict) for verdict in verdicts[:SLOWEST_TOLD] if verdict.latency_ms]
