"""`laggard report --markdown`: an incident summary to paste."""

from laggard.cli.markdown import as_text, table
from laggard.cli.terminal import paragraphs
from laggard.records.answers.report import Report, headline_lines, with_basis
from laggard.records.latency import MAIN_LATENCIES, TITLES
from laggard.reports import wording
from laggard.reports.incident import Section, incident_sections

MAX_CAUSES = 5


def render_incident(report: Report, scope: str) -> str:
    headline = report["headline"]
    title, warning = wording.page_title("incident summary", report, scope), wording.before_headline(report)
    opening = [f"- {f'**{name}:** ' if name else ''}{as_text(text)}" for name, text in headline_lines(headline)]
    opening += [f"- **Also:** {as_text(text)}" for text in headline["also"]]
    blocks = [[f"## {as_text(title)}"], *_sentences(warning), opening, *_sentences(*wording.about_the_data(report))]
    for section in [*incident_sections(report), _causes(report), _latency(report)]:
        if section.sentence or section.rows:
            rows = [list(map(as_text, row)) for row in (section.headings, *section.rows)]
            drawn = table(rows, section.text_columns) if section.rows else []
            blocks += [[f"### {section.title}"], *_sentences(section.sentence), drawn]
    return paragraphs(*blocks, *_sentences(*wording.file_lines(report)))


def _sentences(*texts: str) -> list[list[str]]:
    return [[as_text(text.strip())] for text in texts if text]


def _causes(report: Report) -> Section:
    metric = report["headline"]["metric"]
    rows = [
        [with_basis(each["cause"], each["basis"]), wording.culprit_cell(each, metric), f"{each['shares'][metric]:.0%}"]
        for each in wording.causes_of(report, metric)[:MAX_CAUSES]
    ]
    about = f"{TITLES[metric]}: where the time of the requests above P99 went." if rows else ""
    return Section("Causes", about, ["Cause", "Culprit", "Share"], rows, 2)


def _latency(report: Report) -> Section:
    rows = [
        [TITLES[metric], *(wording.level_cell(figures, level).strip() for level in ("p50", "p90", "p99"))]
        for metric, figures in report["latency_ms"].items()
        if metric in MAIN_LATENCIES
    ]
    rough = "A * marks a percentile of too few values." if any(row[-1].endswith("*") for row in rows) else ""
    return Section("Latency", rough, ["ms", "P50", "P90", "P99"], rows, 1)
