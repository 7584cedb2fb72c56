"""The report on files: on all their requests, and on each run."""

from collections.abc import Callable

from laggard.diagnosis.blocks import RecordBlock
from laggard.records.answers.report import FilesRead, Report
from laggard.records.rows import Request, Verdict
from laggard.records.summary import Summary
from laggard.reports.report import build_report, reword_finding


def verdicts_on(block: RecordBlock, requests: list[Request], progress: Callable[[str], None]) -> list[Verdict]:
    """In the order in which the requests ended. A verdict that came with the files stands, whatever its version."""
    verdicts, unjudged = block.stored_verdicts(requests)
    if unjudged:
        for verdict in block.diagnose(unjudged):
            verdicts.append(verdict)
            progress(f"diagnosing: {len(verdicts):,} of {len(requests):,} requests")
    return sorted(verdicts, key=lambda verdict: (verdict.end_ns, verdict.id))


def report_of_files(pooled: Summary, runs: dict[str, Summary], files: FilesRead, chosen_run: str | None) -> Report:
    report: Report = {**build_report(pooled), "runs": [], **files, "run": chosen_run}
    if len(runs) > 1:
        outside = pooled.outcomes.total() - sum(run.outcomes.total() for run in runs.values())
        besides = f" and {outside:,} requests of no run" if outside else ""
        reword_finding(report, f"This pools {len(runs)} runs{besides}. {report['headline']['finding']}")
        report["runs"] = [{"name": name, **build_report(run)} for name, run in runs.items()]
    return report
