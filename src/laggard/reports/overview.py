"""Parts of the report, for someone who waits: a large range is answered from sketches and samples, and says so."""

from collections.abc import Sequence
from typing import cast

from laggard.records.answers.flows import Flows
from laggard.records.answers.report import LatencyByShape, Overview
from laggard.records.selection import Selection
from laggard.records.shapes import shape_name
from laggard.records.summary import Summary, TimeRange
from laggard.reports.figures import figures
from laggard.reports.flows import describe_flows
from laggard.reports.report import bounds_of, build_report
from laggard.store.database import Database
from laggard.store.queries.flows import route_summaries
from laggard.store.queries.percentiles import add_percentiles
from laggard.store.queries.summary import summarize_tail


def overview(database: Database, time: TimeRange, selection: Selection) -> Overview:
    """For someone who waits: a large range is answered from sketches and samples, and says so."""
    whole = build_report(summarize_tail(database, time, selection))
    return cast(Overview, {key: value for key, value in whole.items() if key in Overview.__required_keys__})


def latency(
    database: Database, time: TimeRange, selection: Selection, metrics: Sequence[str], by_shape: bool = True
) -> LatencyByShape:
    summary = Summary()
    add_percentiles(database, time, selection, summary, metrics, quick=True, by_shape=by_shape)
    return {
        "requests": summary.outcomes["completed"],
        "percentiles": "sketch" if summary.from_rollups else "exact",
        "latency_ms": {metric: figures(summary.latency[metric]) for metric in metrics if metric in summary.latency},
        "mean_ms": summary.mean_ms,
        "tail_mean_ms": summary.tail_ms,
        "shapes": [
            {"shape": shape_name(shape), **bounds_of(shape), "latency_ms": {m: figures(found[m]) for m in found}}
            for shape, found in sorted(summary.shapes.items())
        ],
    }


def previous(
    database: Database, time: TimeRange, selection: Selection, metrics: Sequence[str], now_ns: int
) -> LatencyByShape:
    """`latency` for the stretch of the same length just before."""
    length_ns = max(0, min(time.end_ns, now_ns) - time.start_ns)
    return latency(
        database, TimeRange(max(0, time.start_ns - length_ns), time.start_ns), selection, metrics, by_shape=False
    )


def flows(database: Database, time: TimeRange) -> Flows:
    return {"flows": describe_flows(route_summaries(database, time))}
