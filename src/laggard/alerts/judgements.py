"""What a rule is given, and what it may say. Where it says nothing, an open incident stays open for a while."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Concatenate, Literal, ParamSpec, Protocol, TypeVar

from laggard.records.alerts import Alert
from laggard.records.objectives import Objective, Severity
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.records.times import MINUTE, SECOND
from laggard.store.database import Database
from laggard.store.queries.progress import Progress, of_sources

LANDING_NS = 8 * SECOND  # Rows land up to this long after their requests end.
GIVEN_UP_AFTER_NS = 10 * MINUTE  # A source that is silent for so long holds up no recovery.
FAILED = "failed_requests"  # The cause of a trouble in which most bad requests failed.
UNREADABLE = "store_unreadable"

Labels = dict[str, str]
Args = ParamSpec("Args")
Answer = TypeVar("Answer")
Query = Callable[Concatenate[Database, Args], Answer]


class Ask(Protocol):
    """Runs a query on the store. Tests answer from a simulation instead."""

    def __call__(self, query: Query[Args, Answer], *args: Args.args, **kwargs: Args.kwargs) -> Answer: ...


@dataclass(frozen=True)
class Trouble:
    """Enough to open an incident."""

    labels: Labels
    summary: str
    time: TimeRange  # Of the evidence.
    severity: Severity = "page"
    selection: Selection = field(default_factory=Selection)
    metric: Literal["e2e", "ttft", "max_gap"] | None = None  # Set where finished requests are the evidence.
    part: str = ""  # The objective's own metric, which may be only a part of that.
    objective: Objective | None = None  # It is missed by the requests of `selection`.
    description: str = ""
    cause: str = ""  # Without one, it is that of the metric's tail.
    culprit: str = ""
    advice: str = ""
    page: str = ""
    request: tuple[str, int] | None = None  # An id and an end. Without one, it is the slowest by the metric.
    is_late: bool = False  # It is learned from rows that came late, and may be over.
    replaces: bool = False  # It is news though an incident with its labels is open.


@dataclass(frozen=True)
class Lingering:
    """Enough to keep an open incident from being forgotten."""

    labels: Labels


@dataclass(frozen=True)
class Recovery:
    labels: Labels
    words: str
    at_ns: int | None = None  # Where the evidence ends well before now.
    since_ns: int | None = None  # When the trouble ended, if that was well before it could be known.


Judgement = Trouble | Lingering | Recovery


@dataclass(frozen=True)
class Moment:
    now_ns: int
    watched_ns: int  # For how long the rule has run without a break.
    ask: Ask
    open: list[Alert]  # This and the next are the rule's own.
    resolved: list[Alert]
    firing: list[Alert]  # Of all rules.
    last_asked_ns: int = 0  # When the rule last gave an answer, perhaps before a restart.
    until_ns: int | None = None  # Where the evidence ends, if the moment lies in the past.
    alarms_ns: list[int] = field(default_factory=list)  # A rule that sleeps adds the times from which it must be awake.

    def last(self, length_ns: int) -> TimeRange:
        """Reaches a little into the future, since another host's clock may be ahead."""
        return TimeRange(max(0, self.now_ns - length_ns), self.until_ns or self.now_ns + 30 * SECOND)

    def progress(self, replica: str) -> list[Progress]:
        return self.ask(of_sources, self.now_ns, replica, GIVEN_UP_AFTER_NS)

    def incident(self, labels: Labels) -> Alert | None:
        return next((alert for alert in self.open if alert.labels == labels), None)

    def was_told(self, trouble: Trouble) -> bool:
        """What was seen during an earlier incident belongs to that one."""
        return any(
            alert.labels == trouble.labels and (alert.seen_from_ns or 0) <= trouble.time.end_ns <= (alert.ends_ns or 0)
            for alert in self.resolved
        )

    def resolved_ns(self, labels: Labels) -> int:
        return max((alert.ends_ns or 0 for alert in self.resolved if alert.labels == labels), default=0)


@dataclass(frozen=True)
class Rule:
    name: str  # Of its alerts.
    judge: Callable[[Moment], Iterable[Judgement]]
    every_ns: int
    forget_ns: int  # With no word of an incident for this long, it is resolved as unknown.
    settle_ns: int = 0  # For how long a recovery must hold.
    subject: str = ""  # What tells it from other rules of that name.
    evidence: str = "data"  # What it lacks when it cannot judge.
    # Without an incident, it sleeps until one of these tables gets a row, or until an alarm that it has set.
    woken_by: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        return f"{self.name} {self.subject}".strip()


def percent(share: float) -> str:
    return f"{100 * share:.0f}%" if 0.1 <= share <= 0.99 else f"{100 * share:.3g}%"
