"""The page's tables and lists."""

from laggard.records.answers.figures import Figures, Latencies
from laggard.records.answers.report import Budgeted, Report, with_basis
from laggard.records.answers.request import Explanation
from laggard.records.latency import PHASES, TITLES
from laggard.records.shapes import shape_label
from laggard.records.summary import LEVELS
from laggard.reports import wording
from laggard.reports.page.charts import cause_bars
from laggard.reports.page.markup import Markup, aside, bullets, joined, table, tag
from laggard.runtime.units import duration, number

MAX_ROWS = 16
_FIGURES = ("count", *(level.upper() for level in LEVELS), "P99/P50", "max")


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
    return table(["Reason", "requests"], rows)


def causes(report: Report) -> Markup:
    if not (tail := wording.attributed_tail(report)):
        return Markup()
    rows = [
        [
            joined([with_basis(cause["cause"], cause["basis"]), aside(wording.culprit_cell(cause))]),
            cause["advice"],
            wording.percent(cause["share"]),
            duration(without) if (without := cause["p99_without_ms"].get("e2e")) else "-",
        ]
        for cause in report["causes"]
    ]
    facts = wording.straggler_sentences(report)[:MAX_ROWS]
    facts += [each["sentence"] for each in tail["sets_apart"]]
    sampled = " It rests on a sample that is dense in the tail." if tail["sampled"] else ""
    return joined(
        [
            aside(f"The time of the requests at or above each P99.{sampled}"),
            cause_bars(report["causes"], tail),
            table(["Cause and culprit", "what to do", "end to end", "P99 without (est.)"], rows, text_columns=2),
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
