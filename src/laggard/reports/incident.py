"""An incident summary to hand on, as sections that both the Markdown and the HTML page draw."""

from typing import NamedTuple

from laggard.records.answers.engines import difference_text
from laggard.records.answers.objectives import ReportedResult
from laggard.records.answers.report import Report
from laggard.reports import wording
from laggard.runtime.config.objectives import amount, share
from laggard.runtime.units import moment, time_span

MAX_ROWS = 20


class Section(NamedTuple):
    title: str
    sentence: str
    headings: list[str]
    rows: list[list[str]]
    text_columns: int  # The others hold figures.


def incident_sections(report: Report) -> list[Section]:
    """Those that have something to say."""
    load = Section("Load", report["load"]["sentence"] if report["load"] else "", [], [], 0)
    sections = [load, _objectives(report), _alerts(report), _hit(report), _changes(report)]
    return [_trimmed(each) for each in sections if each.sentence or each.rows]


def _trimmed(section: Section) -> Section:
    """Without its empty columns, and the rows past MAX_ROWS."""
    title, sentence, headings, rows, text_columns = section
    more = f"{len(rows) - MAX_ROWS:,} more are in the report's JSON." if len(rows) > MAX_ROWS else ""
    kept = [n for n in range(len(headings)) if any(row[n] for row in rows[:MAX_ROWS])]
    headings, *rows = ([row[n] for n in kept] for row in [headings, *rows[:MAX_ROWS]])
    return Section(title, f"{sentence} {more}".strip(), headings, rows, sum(n < text_columns for n in kept))


def _objectives(report: Report) -> Section:
    def row(result: ReportedResult) -> list[str]:
        state = result["state"].replace("_", " ") + (" (few requests)" if result["too_few"] else "")
        if from_ns := result["from_ns"]:
            until_ns = result["until_ns"]
            state += f", {time_span(from_ns, until_ns)}" if until_ns else f" since {moment(from_ns)}"
        things = wording.things_counted(result["metric"])
        bad = f"{share(result['bad'] / result['total'])} of {result['total']:,} {things}" if result["total"] else ""
        cause = result["why"]["cause"] if result["why"] else ""
        return [wording.objective_name(result), state, cause, amount(result["measured"], result["unit"]), bad]

    misses = wording.missed_objectives(report["objectives"])
    rows = list(map(row, misses + [each for each in report["objectives"] if each not in misses]))
    return Section("Objectives", "", ["Objective", "Result", "Cause", "Measured", "Bad"], rows, 3)


def _alerts(report: Report) -> Section:
    rows = [
        [
            wording.incident_name(each),
            moment(each["fired_ns"]),
            moment(each["resolved_ns"]) if each["resolved_ns"] else "",
            wording.incident_ending(each),
            ": ".join(filter(None, (each["cause"], each["culprit"]))),
        ]
        for each in reversed(report["alerts"])
    ]
    return Section("Alerts", "", ["Alert", "Fired", "Ended", "State", "Cause"], rows, 5)


def _hit(report: Report) -> Section:
    if not (hit := report["hit"]):
        return Section("", "", [], [], 0)
    # A single replica tells nobody anything.
    replicas = [each for each in hit["replicas"] if each["of"] < hit["of"]]
    rows = [
        [f"{kind} {each['name']}", f"{each['requests']:,} of {each['of']:,}", f"{each['requests'] / each['of']:.0%}"]
        for kind, groups in (("tenant", hit["tenants"]), ("replica", replicas))
        for each in groups
    ]
    return Section("Who was hit", hit["sentence"], ["Who", "Requests hit", "Share"], rows, 1)


def _changes(report: Report) -> Section:
    rows = [
        [wording.change_time(each), each["what"], "; ".join(map(difference_text, each["differences"]))]
        for each in reversed(report["changes"])
    ]
    # Only a recorded engine tells of its restarts.
    none = "No restart or change of flags, version or labels." if "recorder" in report["sources"] else ""
    return Section("Changes", "" if rows else none, ["When", "What", "Differences"], rows, 3)
