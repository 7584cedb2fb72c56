"""Which phase of which route spent the application's time."""

from collections import defaultdict
from statistics import fmean, median

import numpy as np

from laggard.flow_rules import FLOW_PHASES, UNATTRIBUTED
from laggard.records import Json
from laggard.records.rows import Flow
from laggard.records.summary import LEVELS, Distribution
from laggard.reports.figures import figures
from laggard.units import duration

MAX_ROUTES = 20
MIN_GROWTH = 0.1  # A tail this close to the median is explained by its largest phase, not by what grew.
_PHASES = (*FLOW_PHASES, UNATTRIBUTED)


def describe_flows(flows: list[Flow], count: int) -> list[Json]:
    """`flows` is an even sample of `count`. The worst route comes first; past MAX_ROUTES the rest share one entry."""
    grouped = defaultdict(list)
    for flow in sorted(flows, key=lambda flow: (flow.end_ns, flow.id)):
        grouped[flow.service, flow.route].append(flow)
    routes = sorted(grouped.items(), key=lambda route: (_badness(route[1]), route[0]), reverse=True)
    if len(routes) > MAX_ROUTES:
        rest = routes[MAX_ROUTES - 1 :]
        routes[MAX_ROUTES - 1 :] = [(("", f"{len(rest):,} other routes"), [f for _, each in rest for f in each])]
    return [_describe(service, route, each, count / len(flows)) for (service, route), each in routes]


def _total_ms(flow: Flow) -> float:
    return (flow.end_ns - flow.start_ns) / 1e6


def _spent_ms(flow: Flow, phase: str) -> float:
    return flow.phase_ms[flow.phases.index(phase)] if phase in flow.phases else 0.0


def _budget_ms(flow: Flow, phase: str) -> float | None:
    return flow.budget_ms[flow.phases.index(phase)] if phase in flow.phases else None


def _over_total(flow: Flow) -> bool:
    return flow.total_budget_ms is not None and _total_ms(flow) > flow.total_budget_ms


def _phases_over(flow: Flow) -> list[str]:
    parts = zip(flow.phases, flow.phase_ms, flow.budget_ms, strict=True)
    return [phase for phase, ms, budget_ms in parts if budget_ms is not None and ms > budget_ms]


def _over(flow: Flow) -> bool:
    return _over_total(flow) or bool(_phases_over(flow))


def _badness(flows: list[Flow]) -> tuple[int, float]:
    totals_ms = sorted(map(_total_ms, flows))
    return sum(_over(flow) or flow.outcome == "failed" for flow in flows), totals_ms[len(flows) * 99 // 100]


def _figures(values_ms: list[float]) -> Json | None:
    if not values_ms:
        return None
    return figures(Distribution(len(values_ms), np.quantile(values_ms, list(LEVELS.values())).tolist(), max(values_ms)))


def _describe(service: str, route: str, flows: list[Flow], weight: float) -> Json:
    """Percentiles are of the completed flows, but any flow can go over its budget. The budgets shown are the latest."""
    completed = [flow for flow in flows if flow.outcome == "completed"]
    judged = completed or flows
    p99_ms = float(np.quantile([_total_ms(flow) for flow in judged], 0.99))
    tail = [flow for flow in judged if _total_ms(flow) >= p99_ms]
    budgets_ms = {phase: ms for flow in flows for phase, ms in zip(flow.phases, flow.budget_ms, strict=True)}
    over = [flow for flow in flows if _over(flow)]
    budgeted = any(flow.total_budget_ms or any(flow.budget_ms) for flow in flows)
    phases = {
        phase: {
            "latency_ms": _figures([_spent_ms(flow, phase) for flow in completed if phase in flow.phases]),
            "budget_ms": budgets_ms[phase],
            "over_budget": budgets_ms[phase] and round(weight * sum(phase in _phases_over(flow) for flow in over)),
            "usual_ms": round(median(_spent_ms(flow, phase) for flow in judged), 3),
            "tail_mean_ms": round(fmean(_spent_ms(flow, phase) for flow in tail), 3),
        }
        for phase in _PHASES
        if phase in budgets_ms
    }
    entry = {
        "service": service,
        "route": route,
        "count": round(weight * len(flows)),
        "failed": round(weight * sum(flow.outcome == "failed" for flow in flows)),
        "cancelled": round(weight * sum(flow.outcome == "cancelled" for flow in flows)),
        "sampled": weight > 1,
        "latency_ms": _figures([_total_ms(flow) for flow in completed]),
        "budget_ms": flows[-1].total_budget_ms,
        "over_budget": round(weight * len(over)) if budgeted else None,
        "phases": phases,
        "spent_by": (_overspender(over, phases) if over else _tail_spender(phases)) if phases else None,
        "slowest_trace": max(flows, key=_total_ms).id,
    }
    return entry | {"sentence": _sentence(entry, over, weight)}


def _overspender(over: list[Flow], phases: Json) -> str:
    """The phase that went furthest past its allowance: its own budget, or else its usual share of what those leave."""
    excess_ms = dict.fromkeys(phases, 0.0)
    for flow in over:
        budgeted = {phase: ms for phase in phases if (ms := _budget_ms(flow, phase)) is not None}
        allowed_ms = dict(budgeted)
        if flow.total_budget_ms is not None and _over_total(flow):
            usual_ms = {phase: each["usual_ms"] for phase, each in phases.items() if phase not in budgeted}
            left_ms = flow.total_budget_ms - sum(min(ms, _spent_ms(flow, phase)) for phase, ms in budgeted.items())
            scale = min(1, max(0, left_ms) / (sum(usual_ms.values()) or 1))
            allowed_ms |= {phase: ms * scale for phase, ms in usual_ms.items()}
        for phase, ms in allowed_ms.items():
            excess_ms[phase] += max(0, _spent_ms(flow, phase) - ms)
    return max(excess_ms, key=lambda phase: (excess_ms[phase], phases[phase]["tail_mean_ms"]))


def _tail_spender(phases: Json) -> str:
    tail_ms = {phase: each["tail_mean_ms"] for phase, each in phases.items()}
    grown_ms = {phase: ms - phases[phase]["usual_ms"] for phase, ms in tail_ms.items()}
    measure = grown_ms if max(grown_ms.values()) > MIN_GROWTH * sum(tail_ms.values()) else tail_ms
    return str(max(measure, key=measure.__getitem__))


def _sentence(entry: Json, over: list[Flow], weight: float) -> str:
    about, phase = "about " * entry["sampled"], entry["spent_by"]
    facts = [f"{about}{entry['failed']:,} of {entry['count']:,} failed"] if entry["failed"] else []
    if over:
        facts.append(f"{about}{entry['over_budget']:,} of {entry['count']:,} went over budget")
    elif entry["latency_ms"]:
        kept = ", within budget" if entry["over_budget"] == 0 else ""
        facts.append(f"P99 is {duration(entry['latency_ms']['p99'])}{kept}")
    start = f"{entry['route']}: {' and '.join(facts) or 'none completed'}"
    if phase is None:
        return f"{start}."
    shown = entry["phases"][phase]
    name = "time outside any known span" if phase == UNATTRIBUTED else phase
    usual = f"usually {duration(shown['usual_ms']) if shown['usual_ms'] else 'none'}"
    if not over:
        return f"{start}; the slowest spent {duration(shown['tail_mean_ms'])} on {name} ({usual})."
    overspent = [flow for flow in over if phase in _phases_over(flow) or (_over_total(flow) and phase in flow.phases)]
    mean_ms = fmean(_spent_ms(flow, phase) for flow in overspent or over)
    among = f" in {about}{round(weight * len(overspent)):,} of them" if 0 < len(overspent) < len(over) else ""
    against = f"budget {duration(shown['budget_ms'])}" if shown["budget_ms"] else usual
    return f"{start}, mostly on {name}: {duration(mean_ms)} on average{among} ({against})."
