"""What the requests that are still running mean for an objective."""

from collections.abc import Iterable, Mapping
from typing import Any

from laggard.records.counting import Percentiles, Sums
from laggard.records.latency import measure
from laggard.records.objectives import MAX_GROUPS, OTHER_GROUPS, Objective
from laggard.records.rows import Request
from laggard.records.selection import LABEL_PREFIX
from laggard.records.shapes import shape_name, shape_of


def with_running(
    objective: Objective, sums: list[Sums], percentiles: Mapping[str, Percentiles], running: Iterable[Request]
) -> list[Sums]:
    """A running request is bad once it has passed the limit, and until then it is neither good nor bad."""
    if objective.of_flows:
        return sums
    groups, added = {each.group for each in sums}, []
    for request in filter(objective.selection.holds, running):
        group = group_of(request, objective.by)
        if group not in groups and len(groups) >= MAX_GROUPS:
            group = OTHER_GROUPS
        groups.add(group)
        median_ms = percentiles[group].median_ms if group in percentiles else None
        so_far_ms = _so_far_ms(request, objective.metric)
        bad = int(so_far_ms is not None and so_far_ms >= objective.bad_from_ms(median_ms))
        added.append(Sums(0, group, "running", requests=1, measured=bad, over=bad, unanswered=0))
    return sums + added


def _so_far_ms(request: Request, metric: str) -> float | None:
    """The least that the metric can come to. The pace of its tokens is not known until it ends."""
    if metric in ("itl", "tpot"):
        return None
    measured = measure(request)
    awaits_first_token = metric == "ttft" and measured["ttft"] is None and not request.output_tokens
    return measured["e2e" if awaits_first_token else metric]


def group_of(request: Any, by: str) -> str:
    """Of a request or a flow."""
    if by.startswith(LABEL_PREFIX):
        return str(request.labels.get(by.removeprefix(LABEL_PREFIX), ""))
    if by == "shape":
        return shape_name(shape_of(request))
    return str(getattr(request, by)) if by else ""
