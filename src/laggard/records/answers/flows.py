"""An application's routes and their phases."""

from typing import TypedDict

from laggard.records.answers.figures import Figures


class Budgeted(TypedDict):
    latency_ms: Figures | None  # Of the completed flows.
    budget_ms: float | None
    over_budget: int | None


class Phase(Budgeted):
    usual_ms: float
    tail_mean_ms: float


class RouteFigures(Budgeted):
    service: str
    route: str
    count: int
    failed: int
    cancelled: int
    sampled: bool
    phases: dict[str, Phase]
    spent_by: str | None
    slowest_trace: str


class Route(RouteFigures):
    finding: str
    sentence: str  # The route's name, then the finding.


class Flows(TypedDict):
    flows: list[Route]
