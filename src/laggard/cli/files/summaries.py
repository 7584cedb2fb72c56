"""`report`, `check` and `compare` on files that hold only a tool's own figures."""

import argparse
import json
import textwrap
from collections.abc import Sequence

from laggard.cli.check import RESULTS, as_code, markdown_table, verdict_on
from laggard.cli.markdown import as_text
from laggard.cli.terminal import bullets, clipped, paragraphs, table, wrapped
from laggard.errors import LaggardError
from laggard.records.answers.own_figures import OwnCounts
from laggard.records.latency import METRICS, TITLES
from laggard.records.objectives import Objective
from laggard.records.own_figures import OnlySummary, OwnFigures, level_name
from laggard.records.summary import Summary
from laggard.reports.comparing.verdict import FAILING
from laggard.reports.of_files import own_figures
from laggard.reports.report import build_report, reword_finding
from laggard.reports.timings.table import Timings
from laggard.runtime.config.objectives import MAX_CHARS, amount
from laggard.runtime.units import number

MAX_RUNS = 40
_SHOWN = (50, 90, 95, 99, 99.9, 100)


def report(summary: OnlySummary, objectives: Sequence[Objective], args: argparse.Namespace) -> int:
    _require_figures(summary)
    if args.html is not None:
        raise LaggardError(f"a page needs single requests, and this is a summary; leave --html out, or {summary.fix}")
    own, finding = own_figures.report_on(summary), own_figures.finding_on(summary)
    judged = own_figures.check_of(summary, objectives)["objectives"]
    if args.json:
        usual = build_report(Summary())
        reword_finding(usual, f"{finding} {own_figures.for_causes(summary)}")
        print(json.dumps({**usual, **own, "objectives": judged}))
        return 0
    heading = wrapped(f"Run {own['run']}. {finding}" if own["run"] else finding) + wrapped(_counts(own))
    figures = _of_runs(summary.runs) if own["runs"] else _of_one_run(summary.runs[0])
    states = [f"{each['objective']}{_in_run(each['run'])}: {each['state'].replace('_', ' ')}" for each in judged]
    for_causes = wrapped(own_figures.for_causes(summary))
    text = paragraphs(heading, bullets(states), figures, for_causes, ["Files", *bullets(own["notes"])])
    print(textwrap.indent(text, "    ") if args.markdown else text)
    return 0


def _require_figures(*sides: Timings | OnlySummary) -> None:
    for side in sides:
        if isinstance(side, OnlySummary) and not side.runs:
            raise side


def _in_run(name: str | None) -> str:
    return f", in run {name}" if name else ""


def _counts(counts: OwnCounts) -> str:
    known = [
        f"{n:,} {what}"
        for n, what in ((counts["requests"], "completed"), (counts["failed"], "failed"))
        if n is not None
    ]
    return ", ".join(known) or "The number of requests is not given."


def _cell(value: float | None) -> str:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else number(value)


def _of_one_run(run: OwnFigures) -> list[str]:
    given = {each for levels in run.latency_ms.values() for each in levels}
    shown = sorted(given.intersection(_SHOWN) or given)
    metrics = filter(run.latency_ms.__contains__, METRICS)
    rows = [[TITLES[metric], *(_cell(run.latency_ms[metric].get(each)) for each in shown)] for metric in metrics]
    return table([["ms", *(level_name(each).upper() for each in shown)], *rows])


def _of_runs(runs: list[OwnFigures]) -> list[str]:
    """The median and the top percentile of the two latencies that say most."""
    columns = []
    for metric in [each for each in ("ttft", "e2e", *METRICS[1:3]) if any(each in run.latency_ms for run in runs)][:2]:
        given = {each for run in runs for each in run.latency_ms.get(metric, ()) if 50 <= each <= 99}
        columns += [(metric, each) for each in sorted({min(given), max(given)} if given else ())]
    rows = [["Runs (pick one with --run N), ms", "done", "failed"]]
    rows[0] += [f"{metric} {level_name(percentile)}".upper() for metric, percentile in columns]
    for run in runs[:MAX_RUNS]:
        figures = (run.completed, run.failed, *(run.latency_ms.get(metric, {}).get(each) for metric, each in columns))
        rows.append([f"  {clipped(run.name, 42)}", *map(_cell, figures)])
    return table(rows) + ([f"  and {len(runs) - MAX_RUNS} more, in --json"] if len(runs) > MAX_RUNS else [])


def check(summary: OnlySummary, objectives: Sequence[Objective], args: argparse.Namespace) -> int:
    _require_figures(summary)
    found = own_figures.check_of(summary, objectives)
    entries = sorted(found["objectives"], key=lambda entry: entry["state"] == "met")
    rows = [
        {
            "Result": RESULTS[entry["state"]] + (" (few)" if entry["too_few"] else ""),
            "Objective": as_code(entry["objective"], MAX_CHARS),
            "Run": as_code(entry["run"]) if entry["run"] else "",
            "Measured": amount(entry["measured"], entry["unit"]),
            "Limit": amount(entry["limit"], entry["unit"]),
            "Count": _cell(entry["completed"]),
        }
        for entry in entries
    ]
    notes = [
        f"- {row['Objective']}{row['Run'] and ', run '}{row['Run']}: {entry['note']}"
        for row, entry in zip(rows, entries, strict=True)
        if entry["note"]
    ]
    verdict = verdict_on([entry["state"] for entry in entries], any(entry["too_few"] for entry in entries))
    notes += [f"- {as_text(note)}" for note in found["notes"]]
    print(json.dumps(found) if args.json else paragraphs([f"## Laggard check: {verdict}"], markdown_table(rows), notes))
    return 0 if found["passed"] else 1


def compare(before: Timings | OnlySummary, after: Timings | OnlySummary, args: argparse.Namespace) -> int:
    _require_figures(before, after)
    found = own_figures.comparison_of(before, after)
    rows = [["ms", "", "", "before", "after", "change"]]
    for row in found["metrics"]:
        title = f"{clipped(row['run'], 30)}: {TITLES[row['metric']]}" if row["run"] else TITLES[row["metric"]]
        figures = number(row["before_ms"]), number(row["after_ms"]), f"{row['change']:+,.1%}"
        rows.append([title, row["percentile"].upper(), row["verdict"], *figures])
    opening = [*wrapped(found["summary"]), f"Before: {_counts(found['before'])}", f"After: {_counts(found['after'])}"]
    text = paragraphs(opening, table(rows, text_columns=3) if found["metrics"] else [], bullets(found["notes"]))
    print(json.dumps(found) if args.json else text)
    return int(found["verdict"] in FAILING)
