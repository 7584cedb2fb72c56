"""Answers on files that hold only a tool's own figures. They have the usual keys, with null for what is not known."""

from typing import Literal, TypedDict

from laggard.records.answers.changes import Verdict
from laggard.records.answers.objectives import State


class OwnCounts(TypedDict):
    requests: int | None  # The completed ones.
    failed: int | None
    cancelled: None


class OwnRun(OwnCounts):
    name: str
    latency_ms: dict[str, dict[str, float | None]]


class OwnReport(OwnCounts):
    percentiles: Literal["tool"]
    latency_ms: dict[str, dict[str, float | None]]  # Empty for several runs, since percentiles cannot be pooled.
    runs: list[OwnRun]
    run: str | None
    notes: list[str]
    not_visible: list[str]


class OwnResult(TypedDict):
    objective: str
    metric: str
    level: float
    run: str | None
    state: State
    too_few: bool
    unit: Literal["ms", "ratio"]
    measured: float | None
    limit: float
    completed: int | None
    failed: int | None
    note: str


class OwnCheck(TypedDict):
    passed: bool
    complete: bool
    percentiles: Literal["tool"]
    objectives: list[OwnResult]
    notes: list[str]


class OwnChange(TypedDict):
    run: str | None
    metric: str
    percentile: str
    before_ms: float
    after_ms: float
    change: float
    change_interval_ms: None
    change_interval: None
    verdict: Verdict


class OwnComparison(TypedDict):
    verdict: Verdict
    summary: str
    percentiles: Literal["tool"]
    complete: bool
    before: OwnCounts
    after: OwnCounts
    metrics: list[OwnChange]
    notes: list[str]
