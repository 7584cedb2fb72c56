"""Which phase of which route spent the application's time."""

from statistics import fmean, median

from laggard.records.answers.report import Phase, Route, RouteFigures
from laggard.records.flows import budget_ms, is_over_total, spent_ms
from laggard.records.rows import Flow
from laggard.records.summary import RouteSummary
from laggard.reports.figures import figures
from laggard.runtime.config.flow_rules import UNATTRIBUTED
from laggard.runtime.units import duration

MIN_GROWTH = 0.1  # A tail this close to the median is explained by its largest phase, not by what grew.


def describe_flows(routes: list[RouteSummary]) -> list[Route]:
    """The worst route comes first, and the entry that the other routes share comes last."""
    return [_describe(route) for route in sorted(routes, key=_worst_first)]


def _worst_first(route: RouteSummary) -> tuple[bool, int, float, str, str]:
    return route.others is not None, -route.failed_or_over, -round(route.p99_ms, 6), route.service, route.route


def _describe(route: RouteSummary) -> Route:
    """Percentiles are of the completed flows, but any flow can go over its budget."""
    usual, tail, over = route.samples
    phases: dict[str, Phase] = {
        name: {
            "latency_ms": figures(phase.latency) if phase.latency else None,
            "budget_ms": None if route.others else phase.budget_ms,  # Each of those routes has its own.
            "over_budget": phase.over_budget,
            "usual_ms": round(_usual_ms(route, name), 3),
            # The store's samples are read after its counts, so rows that expired in between can leave one empty.
            "tail_mean_ms": round(fmean([spent_ms(flow, name) for flow in tail] or [0]), 3),
        }
        for name, phase in route.phases.items()
    }
    count = route.outcomes.total()
    entry: RouteFigures = {
        "service": route.service,
        "route": f"{route.others.routes:,} other routes" if route.others else route.route,
        "count": count,
        "failed": route.outcomes["failed"],
        "cancelled": route.outcomes["cancelled"],
        "sampled": len(usual) < (route.outcomes["completed"] or count) or len(over) < (route.over_budget or 0),
        "latency_ms": figures(route.latency) if route.latency else None,
        "budget_ms": None if route.others else route.budget_ms,
        "over_budget": route.over_budget,
        "phases": phases,
        "spent_by": (_overspender(over, phases) if over else _tail_spender(phases)) if phases else None,
        "slowest_trace": route.slowest_trace,
    }
    finding = _finding(entry, route)
    return {**entry, "finding": finding, "sentence": f"{entry['route']}: {finding}"}


def _usual_ms(route: RouteSummary, phase: str) -> float:
    """The median of all flows, with this phase or without it."""
    if (latency := route.phases[phase].latency) and latency.count == route.outcomes["completed"]:
        return latency.at("p50")
    return median([spent_ms(flow, phase) for flow in route.samples.usual] or [0])


def _overspender(over: list[Flow], phases: dict[str, Phase]) -> str:
    """The phase that went furthest past its allowance: its own budget, or else its usual share of what those leave."""
    excess_ms = dict.fromkeys(phases, 0.0)
    for flow in over:
        budgeted = {phase: ms for phase in phases if (ms := budget_ms(flow, phase)) is not None}
        allowed_ms = dict(budgeted)
        if flow.total_budget_ms is not None and is_over_total(flow):
            usual_ms = {phase: each["usual_ms"] for phase, each in phases.items() if phase not in budgeted}
            left_ms = flow.total_budget_ms - sum(min(ms, spent_ms(flow, phase)) for phase, ms in budgeted.items())
            scale = min(1, max(0, left_ms) / (sum(usual_ms.values()) or 1))
            allowed_ms |= {phase: ms * scale for phase, ms in usual_ms.items()}
        for phase, ms in allowed_ms.items():
            excess_ms[phase] += max(0, spent_ms(flow, phase) - ms)
    return max(excess_ms, key=lambda phase: (excess_ms[phase], phases[phase]["tail_mean_ms"]))


def _tail_spender(phases: dict[str, Phase]) -> str:
    tail_ms = {phase: each["tail_mean_ms"] for phase, each in phases.items()}
    grown_ms = {phase: ms - phases[phase]["usual_ms"] for phase, ms in tail_ms.items()}
    measure = grown_ms if max(grown_ms.values()) > MIN_GROWTH * sum(tail_ms.values()) else tail_ms
    return max(measure, key=measure.__getitem__)


def _finding(entry: RouteFigures, route: RouteSummary) -> str:
    facts = [f"{entry['failed']:,} of {entry['count']:,} failed"] if entry["failed"] else []
    if route.over_budget:
        where = f" on {route.others.over_budget:,} of these routes" if route.others else ""
        facts.append(f"{route.over_budget:,} of {entry['count']:,} went over budget{where}")
    elif entry["latency_ms"]:
        kept = ", within budget" if route.over_budget == 0 else ""
        facts.append(f"P99 is {duration(entry['latency_ms']['p99'])}{kept}")
    start = " and ".join(facts) or "none completed"
    if entry["spent_by"] is None:
        return f"{start}."
    shown, phase = entry["phases"][entry["spent_by"]], route.phases[entry["spent_by"]]
    name = "time outside any known span" if entry["spent_by"] == UNATTRIBUTED else entry["spent_by"]
    usual = f"usually {duration(shown['usual_ms']) if shown['usual_ms'] else 'none'}"
    if not route.over_budget or not phase.overspent:
        return f"{start}; the slowest spent {duration(shown['tail_mean_ms'])} on {name} ({usual})."
    among = f" in {phase.overspent:,} of them" if phase.overspent < route.over_budget else ""
    against = f"budget {duration(shown['budget_ms'])}" if shown["budget_ms"] else usual
    return f"{start}, mostly on {name}: {duration(phase.overspent_ms / phase.overspent)} on average{among} ({against})."
