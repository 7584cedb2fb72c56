"""Lays out the report's flows: a sentence for each of the worst routes, and the phases of the very worst."""

from laggard.cli.terminal import clipped, table, wrapped
from laggard.records.answers.flows import Budgeted, Route
from laggard.reports.wording import level_cell
from laggard.runtime.units import number

MAX_ROUTES = 3
MAX_NAME_CHARS = 40


def flow_lines(routes: list[Route]) -> list[str]:
    if not routes:
        return []
    several = len({route["service"] for route in routes} - {""}) > 1
    worst, *others = (_sentence(route, several) for route in routes[:MAX_ROUTES])
    more = [f"and {len(routes) - MAX_ROUTES} more routes, in --json"] if len(routes) > MAX_ROUTES else []
    return [*worst, *_phases(routes[0]), *(line for lines in others for line in lines), *more]


def _sentence(route: Route, with_service: bool) -> list[str]:
    name = f"{route['service']} {route['route']}" if with_service else route["route"]
    return wrapped(f"Route {clipped(name, MAX_NAME_CHARS)}: {route['finding']}", "  ")


def _phases(route: Route) -> list[str]:
    if not route["latency_ms"]:
        return []
    columns: dict[str, Budgeted] = {"total": route, **route["phases"]}
    rows = [["  ms", *columns]]
    # A phase's percentiles are of the flows that had it, which for a fallback are few.
    counts = [each["latency_ms"]["count"] if each["latency_ms"] else 0 for each in columns.values()]
    rows.append(["  count", *(f"{count:,} " for count in counts)])
    for level in ("p50", "p99"):
        cells = [level_cell(each["latency_ms"], level) if each["latency_ms"] else "- " for each in columns.values()]
        rows.append([f"  {level.upper()}", *cells])
    if route["over_budget"] is not None:
        budgets_ms = [each["budget_ms"] for each in columns.values()]
        rows.append(["  budget", *(f"{number(ms)} " if ms else "- " for ms in budgets_ms)])
    return table(rows)
