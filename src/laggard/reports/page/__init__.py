"""A report as one page for a ticket: no script, and nothing to fetch."""

from typing import NamedTuple

from laggard import __version__
from laggard.records.answers.report import Report
from laggard.records.answers.request import Explanation
from laggard.records.answers.timelines import GpuPoint, RequestPoint, Timeline
from laggard.reports.page import charts, sections
from laggard.reports.page.markup import Markup, aside, bullets, section, tag
from laggard.reports.page.style import STYLE
from laggard.reports.wording import chosen_run, counts_line, file_lines

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'"
_META = Markup(
    f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
)


class Findings(NamedTuple):
    report: Report
    slowest: list[Explanation]
    request_timeline: Timeline[RequestPoint]
    gpu_timeline: Timeline[GpuPoint]


def render_page(findings: Findings, scope: str = "") -> str:
    """`scope` says which requests, if not all."""
    report = findings.report
    finding, fix = chosen_run(report) + report["headline"]["finding"], report["headline"]["fix"]
    title = " · ".join(["Laggard report", *report["models"][:3], *filter(None, [scope])])
    body = tag(
        "body",
        aside(title),
        tag("h1", finding),
        tag("p", tag("strong", "Fix: "), fix) if fix else "",
        aside(counts_line(report)),
        aside(f"This is a recording, not live traffic: {report['recording']}") if report["recording"] else "",
        sections.tiles(report["latency_ms"]),
        section("Failures", sections.failures(report)),
        section("Runs", sections.runs(report)),
        section("Causes", sections.causes(report)),
        section("Flows", sections.flows(report)),
        section("Phases", charts.phase_bars(report)),
        section("Percentiles", charts.percentile_curves(report["latency_ms"]), sections.percentiles(report)),
        section("Over time", charts.request_charts(findings.request_timeline, dated=report["first_ns"] is not None)),
        section("GPUs", sections.gpus(report), charts.gpu_charts(findings.gpu_timeline, report["gpus"])),
        section("Slowest requests", sections.slowest(findings.slowest)),
        section("Not visible", bullets(report["not_visible"])),
        section("Files", bullets(file_lines(report))),
        aside(f"Made by Laggard {__version__}."),
    )
    head = tag("head", _META, tag("title", title), tag("style", Markup(STYLE)))
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"
