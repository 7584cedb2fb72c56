"""When a flow is over budget, and which routes a report names. The store has the same definitions in SQL."""

from laggard.records.rows import Flow

MAX_ROUTES = 20  # Entries in a report. With more routes than this, the last entry holds all the rest.
SAMPLED_FLOWS = 10_000  # Of each kind in `FlowSamples`, shared equally among the entries.


def total_ms(flow: Flow) -> float:
    return (flow.end_ns - flow.start_ns) / 1e6


def spent_ms(flow: Flow, phase: str) -> float:
    return flow.phase_ms[flow.phases.index(phase)] if phase in flow.phases else 0.0


def budget_ms(flow: Flow, phase: str) -> float | None:
    return flow.budget_ms[flow.phases.index(phase)] if phase in flow.phases else None


def is_over_total(flow: Flow) -> bool:
    return flow.total_budget_ms is not None and total_ms(flow) > flow.total_budget_ms


def phases_over(flow: Flow) -> list[str]:
    parts = zip(flow.phases, flow.phase_ms, flow.budget_ms, strict=True)
    return [phase for phase, ms, allowed_ms in parts if allowed_ms is not None and ms > allowed_ms]


def is_over(flow: Flow) -> bool:
    return is_over_total(flow) or bool(phases_over(flow))


def named_routes(routes: int) -> int:
    """How many of so many routes get an entry of their own."""
    return routes if routes <= MAX_ROUTES else MAX_ROUTES - 1
