"""How objectives stand, and which to set."""

from typing import Literal, TypedDict

from laggard.records.answers.blame import Why
from laggard.records.answers.files import FilesRead
from laggard.records.answers.health import Lacking

State = Literal["met", "missed", "unfinished", "not_measured", "no_requests"]


class Result(TypedDict):
    """Whether one group of requests met one objective. For `itl`, `total`, `bad` and `slow` count gaps."""

    objective: str
    metric: str
    level: float
    by: str | None
    group: str
    state: State
    too_few: bool
    needs: int  # How many values the percentile needs.
    unit: Literal["ms", "ratio"]
    measured: float | None
    limit: float
    total: int
    bad: int
    slow: int  # Of the bad, those that completed.
    bad_failed: int
    completed: int
    failed: int
    cancelled: int
    running: int
    unmeasured: int | None  # Completed requests that lack the metric.
    budget_left: float | None
    judged_share: float | None  # Of the requests that broke the limit, the share that has a verdict.
    why: Why | None


def outcomes_of(result: Result) -> dict[str, int]:
    return {outcome: result[outcome] for outcome in ("completed", "failed", "cancelled", "running")}


class RangeResult(Result):
    window_s: int | None  # The objective's `over`.
    covered_s: int | None  # From its first request to its last.


class ReportedResult(RangeResult):
    """If it was judged only on the time of its alert, that is from `from_ns` until `until_ns` or the range's end."""

    from_ns: int | None
    until_ns: int | None


class RunResult(RangeResult):
    run: str | None
    dropped_requests: int


class Checked(Lacking, FilesRead):
    objectives: list[RunResult]


class Check(Checked):
    passed: bool
    complete: bool


class Status(Result):
    """The result now, in the objective's own window."""

    met: bool | None  # None if there are too few requests to tell.
    label: str  # Its state in a word or two.
    note: str  # What a reader should know of that state, and how to get a budget.
    window_s: int
    covered_s: int
    burn_rates: dict[str, float | None]  # By window.
    burn_window: str | None  # The window whose rate gives `runs_out_ns`.
    runs_out_ns: int | None


class TrendPoint(TypedDict):
    t_ns: int
    total: int
    bad: int
    met: bool | None
    burn_rate: float | None
    budget_left: float | None


class Trend(TypedDict):
    bucket_s: int
    points: list[TrendPoint]


class Suggested(TypedDict):
    objective: str
    baseline_ms: float
    worst_day_ms: float
    limit_ms: float


class Suggestion(TypedDict):
    requests: int
    days: int
    objectives: list[Suggested]
    too_little: list[str]  # Sentences that say where the baseline is too small.
    notes: list[str]
    enough: bool
    toml: str
    flags: str
