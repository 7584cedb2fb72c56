"""Lays a comparison out for a terminal."""

from laggard.cli.terminal import paragraphs, plain, table, wrapped
from laggard.records.answers.comparing import SIDES, CauseChange, Comparison, Pinned, SideCounts
from laggard.records.latency import TITLES
from laggard.reports.lacking import behind_sentence
from laggard.runtime.units import number

MAX_CAUSES = 5


def render_comparison(found: Comparison) -> str:
    opening = wrapped(found["summary"]) + [_counts(side.capitalize(), found[side]) for side in SIDES]
    notes = [line for note in found["notes"] for line in wrapped(note, "  ")]
    return paragraphs(opening, _metrics(found), _causes(found["causes"]), notes)


def render_pin(pinned: Pinned) -> str:
    kept = f", keeping {pinned['sample']}" if pinned["sample"] else ""
    lines = [
        plain(behind_sentence(pinned["behind"])),
        f"Pinned {pinned['requests']:,} requests in {plain(pinned['path'])}{kept}.",
        f"Compare with it: laggard compare {plain(pinned['baseline'])} AFTER",
    ]
    return "\n".join(filter(None, lines))


def _counts(name: str, side: SideCounts) -> str:
    return f"{name}: {side['requests']:,} completed, {side['failed']:,} failed, {side['cancelled']:,} cancelled"


def _metrics(found: Comparison) -> list[str]:
    reweighted = found["mix"]["reweighted"]
    headings = ["before", "after", "change", f"{found['confidence']:.0%} interval"]
    if reweighted:
        headings.append("as measured")
    rows, last = [["ms, at an equal mix" if reweighted else "ms", "", "", *headings]], None
    for row in found["metrics"]:
        cells = [TITLES[row["metric"]] if row["metric"] != last else "", row["percentile"].upper(), row["verdict"]]
        cells += [number(row["before_ms"]), number(row["after_ms"])]
        if row["change"] is None or row["change_interval"] is None:
            cells += ["-", "{:+,.2f} to {:+,.2f} ms".format(*row["change_interval_ms"])]
        else:
            cells += [_percent(row["change"]), " to ".join(map(_percent, row["change_interval"]))]
        if measured := row.get("as_measured"):
            cells.append(f"{number(measured['before_ms'])} → {number(measured['after_ms'])}")
        rows.append(cells)
        last = row["metric"]
    return table(rows, text_columns=3) if found["metrics"] else []


def _percent(change: float) -> str:
    return f"{change:+,.{1 if abs(change) < 0.1 else 0}%}"


def _causes(causes: list[CauseChange]) -> list[str]:
    rows = []
    for each in causes[:MAX_CAUSES]:
        times_ms = each["before_tail_ms"], each["after_tail_ms"], each["before_ms"], each["after_ms"]
        rows.append([each["cause"], each["change"], *map(number, times_ms)])
    headings = ["Causes, ms a request", "", "slowest before", "after", "all before", "after"]
    return table([headings, *rows], text_columns=2) if rows else []
