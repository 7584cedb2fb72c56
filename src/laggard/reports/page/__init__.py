"""A report as one page for a ticket: no script, and nothing to fetch."""

from typing import NamedTuple

from laggard import __version__
from laggard.records.answers.figures import Figures, Latencies
from laggard.records.answers.report import Budgeted, Report, headline_lines, with_basis
from laggard.records.answers.request import Explanation
from laggard.records.answers.timelines import GpuPoint, RequestPoint, Timeline
from laggard.records.latency import PHASES, TITLES
from laggard.records.shapes import shape_label
from laggard.records.summary import LEVELS
from laggard.reports import wording
from laggard.reports.incident import Section, incident_sections
from laggard.reports.page import charts
from laggard.reports.page.markup import Markup, aside, bullets, joined, section, table, tag
from laggard.reports.page.style import STYLE
from laggard.runtime.units import duration, number

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'"
_META = Markup(
    f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
)
MAX_ROWS = 16
_FIGURES = ("count", *(level.upper() for level in LEVELS), "P99/P50", "max")


class Findings(NamedTuple):
    report: Report
    slowest: list[Explanation]
    request_timeline: Timeline[RequestPoint]
    gpu_timeline: Timeline[GpuPoint]


def render_page(findings: Findings, scope: str = "") -> str:
    """`scope` says which requests, if not all."""
    report = findings.report
    title = wording.page_title("report", report, scope)
    body = tag(
        "body",
        aside(title),
        opening(report),
        aside(wording.counts_line(report)),
        aside(f"This is a recording, not live traffic: {report['recording']}") if report["recording"] else "",
        tiles(report["latency_ms"]),
        *map(incident_section, incident_sections(report)),
        section("Failures", failures(report)),
        section("Runs", runs(report)),
        section("Causes", causes(report)),
        section("Flows", flows(report)),
        section("Phases", charts.phase_bars(report)),
        section("Percentiles", charts.percentile_curves(report["latency_ms"]), percentiles(report)),
        section("Over time", charts.request_charts(findings.request_timeline, dated=report["first_ns"] is not None)),
        section("GPUs", gpus(report), charts.gpu_charts(findings.gpu_timeline, report["gpus"])),
        section("Slowest requests", slowest(findings.slowest)),
        section("Not visible", bullets(report["not_visible"])),
        section("Files", bullets(wording.file_lines(report))),
        aside(f"Made by Laggard {__version__}."),
    )
    head = tag("head", _META, tag("title", title), tag("style", Markup(STYLE)))
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def opening(report: Report) -> Markup:
    headline, warning = report["headline"], wording.before_headline(report)
    (title, missed), *others = headline_lines(headline)
    others += [("Also", text) for text in headline["also"]]
    return tag(
        "header",
        tag("p", warning, class_="warning") if warning else "",
        tag("h1", f"{title}: " if title == "Missed" else "", missed),
        *(tag("p", tag("strong", f"{name}: "), text) for name, text in others),
        class_=headline["state"] or "",
    )


def incident_section(part: Section) -> Markup:
    sentence = tag("p", part.sentence) if part.sentence else ""
    return section(part.title, sentence, table(part.headings, part.rows, part.text_columns, "cards"))


def tiles(latency: Latencies) -> Markup:
    made = [
        tag(
            "div",
            tag("div", f"{TITLES[metric]}, P99", class_="dim"),
            tag("strong", duration(figures["p99"])),
            tag("div", f"median {duration(figures['p50'])} · max {duration(figures['max'])}", class_="dim"),
        )
        for metric in ("e2e", "ttft", "itl", "max_gap")
        if (figures := latency.get(metric))
    ]
    return tag("div", *made, class_="tiles")


def failures(report: Report) -> Markup:
    rows = [[reason or "no reason given", f"{count:,}"] for reason, count in report["failures"].items()]
    return table(["Reason", "Requests"], rows, kind="cards")


def causes(report: Report) -> Markup:
    if not (tail := wording.attributed_tail(report)):
        return Markup()
    metric = report["headline"]["metric"]
    rows = [
        [
            joined([with_basis(cause["cause"], cause["basis"]), aside(wording.culprit_cell(cause, metric))]),
            cause["advice"],
            wording.percent(cause["shares"].get(metric)),
            duration(without) if (without := cause["p99_without_ms"].get(metric)) else "-",
        ]
        for cause in sorted(report["causes"], key=lambda cause: -cause["shares"].get(metric, 0))
    ]
    facts = wording.straggler_sentences(report)[:MAX_ROWS]
    facts += [each["sentence"] for each in tail["sets_apart"]]
    sampled = " It rests on a sample that is dense in the tail." if tail["sampled"] else ""
    return joined(
        [
            aside(f"The time of the requests at or above each P99.{sampled}"),
            charts.cause_bars(report["causes"], tail),
            table(["Cause and culprit", "What to do", TITLES[metric], "P99 without (est.)"], rows, 2, "cards"),
            bullets(facts),
        ]
    )


def runs(report: Report) -> Markup:
    listed = list(enumerate(report.get("runs", ())))
    rows = [[wording.run_title(place, run), *wording.run_cells(run)] for place, run in listed]
    told = [f"{wording.run_title(place, run)}: {run['summary']}" for place, run in listed[:MAX_ROWS]]
    return joined([table(["Run", *wording.RUN_HEADINGS], rows, text_columns=2), bullets(told)])


def percentiles(report: Report) -> Markup:
    shapes = wording.telling_shapes(report)
    several = len({rank["replica"] for rank in report["ranks"]}) > 1
    steps = [
        (f"{rank['replica'] if several else ''} rank {rank['rank']}", rank["step_ms"])
        for rank in report["ranks"]
        if rank["step_ms"]
    ]
    tables = [
        _figures("ms", [(_title(metric), figures) for metric, figures in report["latency_ms"].items()]),
        _figures(wording.shapes_title(shapes), [(shape_label(shape), shape["latency_ms"]["e2e"]) for shape in shapes]),
        _figures("Steps by rank", sorted(steps, key=lambda named: -named[1]["p99"])),
    ]
    rough = any(
        figures["too_few"]
        for figures in (*report["latency_ms"].values(), *(each["latency_ms"]["e2e"] for each in shapes))
    )
    return joined([*tables, aside("* Rough: too few values.") if rough else ""])


def flows(report: Report) -> Markup:
    parts = []
    for route in report["flows"][:MAX_ROWS]:
        columns: dict[str, Budgeted] = {"total": route, **route["phases"]}
        named = [
            (f"{name} (budget {duration(each['budget_ms'])})" if each["budget_ms"] else name, each["latency_ms"])
            for name, each in columns.items()
            if each["latency_ms"]
        ]
        parts += [tag("p", route["sentence"]), _figures("ms", named)]
    return joined(parts)


def gpus(report: Report) -> Markup:
    (headings, *rows), text_columns = wording.gpu_table(report["gpus"])
    return table(headings, rows, text_columns)


def slowest(verdicts: list[Explanation]) -> Markup:
    return joined(
        tag("p", tag("code", each["id"]), f" (tenant {each['tenant']})" if each["tenant"] else "", f" {each['story']}")
        for each in verdicts
    )


def _title(metric: str) -> str:
    return tag("span", TITLES[metric], class_="part") if metric in (*PHASES, "collective") else TITLES[metric]


def _figures(title: str, named: list[tuple[str, Figures]]) -> Markup:
    if len(named) > MAX_ROWS:
        title += f", slowest {MAX_ROWS} of {len(named)}"
    rows = [[name, *wording.level_cells(figures), number(figures["max"])] for name, figures in named[:MAX_ROWS]]
    return table([title, *_FIGURES], rows)
