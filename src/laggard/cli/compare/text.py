"""Lays a comparison out for a terminal."""

from laggard.cli.terminal import plain, table, wrapped
from laggard.records import Json
from laggard.records.latency import TITLES
from laggard.reports.lacking import behind_sentence
from laggard.runtime.units import number

MAX_CAUSES = 5


def render_comparison(found: Json) -> str:
    blocks = [
        wrapped(found["summary"]) + [_counts(side, found[side]) for side in ("before", "after")],
        _metrics(found),
        _causes(found["causes"]),
        [line for note in found["notes"] for line in wrapped(note, "  ")],
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def render_pin(pinned: Json) -> str:
    kept = f", keeping {pinned['sample']}" if pinned["sample"] else ""
    lines = [
        plain(behind_sentence(pinned["behind"])),
        f"Pinned {pinned['requests']:,} requests in {plain(pinned['path'])}{kept}.",
        f"Compare with it: laggard compare {plain(pinned['baseline'])} AFTER",
    ]
    return "\n".join(filter(None, lines))


def _counts(name: str, side: Json) -> str:
    return "{}: {requests:,} completed, {failed:,} failed, {cancelled:,} cancelled".format(name.capitalize(), **side)


def _metrics(found: Json) -> list[str]:
    reweighted = found["mix"]["reweighted"]
    headings = ["before", "after", "change", f"{found['confidence']:.0%} interval", *["as measured"] * reweighted]
    rows, last = [["ms, at an equal mix" if reweighted else "ms", "", "", *headings]], None
    for row in found["metrics"]:
        cells = [TITLES[row["metric"]] if row["metric"] != last else "", row["percentile"].upper(), row["verdict"]]
        cells += [number(row["before_ms"]), number(row["after_ms"])]
        if row["change"] is None:
            cells += ["-", "{:+,.2f} to {:+,.2f} ms".format(*row["change_interval_ms"])]
        else:
            cells += [_percent(row["change"]), " to ".join(map(_percent, row["change_interval"]))]
        rows.append(cells + ([" → ".join(map(number, row["as_measured"].values()))] if reweighted else []))
        last = row["metric"]
    return table(rows, text_columns=3) if found["metrics"] else []


def _percent(change: float) -> str:
    return f"{change:+,.{1 if abs(change) < 0.1 else 0}%}"


def _causes(causes: list[Json]) -> list[str]:
    keys = ("before_tail_ms", "after_tail_ms", "before_ms", "after_ms")
    rows = [[each["cause"], each["change"], *(number(each[key]) for key in keys)] for each in causes[:MAX_CAUSES]]
    headings = ["Causes, ms a request", "", "slowest before", "after", "all before", "after"]
    return table([headings, *rows], text_columns=2) if rows else []
