"""The report on files: on all their requests, and on each run."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

from laggard.diagnosis import diagnose
from laggard.records import Json
from laggard.records.groups import grouped
from laggard.records.rows import RUN, Records, Request, Verdict
from laggard.records.summary import Summary
from laggard.reports.report import build_report


def verdicts_on(block: Records, requests: list[Request], progress: Callable[[str], None]) -> list[Verdict]:
    """In the order in which the requests ended."""
    verdicts = []
    for verdict in _diagnosed(block, requests):
        verdicts.append(verdict)
        progress(f"diagnosing: {len(verdicts):,} of {len(requests):,} requests")
    return sorted(verdicts, key=lambda verdict: (verdict.end_ns, verdict.id))


def _diagnosed(block: Records, requests: list[Request]) -> Iterator[Verdict]:
    """Runs without dates were put at the same time, but never met."""

    def undated_run(request: Request) -> str | None:
        return None if request.clock == "epoch" else request.labels.get(RUN)

    others = defaultdict(list, grouped(block.requests, undated_run))
    for run, own in grouped(requests, undated_run).items():
        yield from diagnose(replace(block, requests=others[run]), own)


def report_with_runs(pooled: Summary, runs: dict[str, Summary]) -> Json:
    report = build_report(pooled)
    if len(runs) < 2:
        return report | {"runs": []}
    outside = pooled.outcomes.total() - sum(run.outcomes.total() for run in runs.values())
    besides = f" and {outside:,} requests of no run" if outside else ""
    return report | {
        "summary": f"This pools {len(runs)} runs{besides}. {report['summary']}",
        "runs": [{"name": name, **build_report(run)} for name, run in runs.items()],
    }
