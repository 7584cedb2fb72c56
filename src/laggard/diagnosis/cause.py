"""What a cause is. It finds time in one or more of five ways, and says how to tell and fix it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from laggard.diagnosis.arrays import Array, Curve
from laggard.diagnosis.evidence import FRONT_END, Evidence, process_culprit
from laggard.diagnosis.inferred.own_work import Segment
from laggard.diagnosis.inferred.traffic import Traffic
from laggard.diagnosis.model.limits import Limits
from laggard.diagnosis.model.shares import BlameBy
from laggard.diagnosis.model.timeline import Timeline
from laggard.records.colours import Look
from laggard.records.rows import Request
from laggard.records.verdicts import UNEXPLAINED, Basis, Culprit

Metric = Literal["e2e", "ttft", "gap"]


@dataclass(frozen=True, eq=False)
class Claim:
    """Time that a cause asks for, in each tick."""

    ns: Array
    culprit: Culprit = field(default_factory=lambda: Culprit())
    basis: Basis = "measured"
    exact: bool = False  # It was timed. Otherwise `ns` is a bound, granted only where steps were slow for their work.
    behind: str = ""
    brief: bool = False  # A wait for the running step to end, which explains no more than that.


class Stop(NamedTuple):
    """When the front end stood still."""

    culprit: Culprit
    curve: Curve
    basis: Basis = "measured"


class Delivery(NamedTuple):
    """Output that was ready long before the client had it."""

    request: Request
    ns: float
    silence: float  # The longest share of that time in which the front end did nothing for anyone else.
    evidence: Evidence


class Breakdown(NamedTuple):
    """The part of a request that one figure covers, once the steps and the front end have had their say."""

    request: Request
    metric: Metric
    start: float
    end: float
    waited: tuple[float, float]  # From its hand-over until it was served, or else its first chunk.
    parts: dict[str, float]  # Nanoseconds by cause, with OWN and UNEXPLAINED.
    own_prefill_ns: float
    segments: list[Segment]  # Empty where there are steps.


class Found(NamedTuple):
    """Time that a cause takes over, as far as there is any."""

    ns: float
    culprit: Culprit
    basis: Basis = "inferred"
    taken_from: str = UNEXPLAINED
    also_from: str = ""


Finder = Callable[[Breakdown], Iterable[Found]]


@dataclass(frozen=True, eq=False)
class Cause:
    name: str
    look: Look
    title: str  # Fits "behind that was …" and "… is mostly …".
    story: str  # With {time} and {who}.
    advice: str  # {--some-flag} becomes the flag and its current value.
    follows: Literal["load", "fault"] = "fault"
    acts_on: Literal["engine", "front_end", "delivery", "retry"] = "engine"  # Says which phases it can delay.
    holds: Callable[[Timeline], Iterable[Claim]] | None = None  # It held up whole steps.
    waits: Callable[[Limits], Iterable[Claim]] | None = None  # It kept requests out of steps.
    stops: Callable[[Evidence], Iterable[Stop]] | None = None  # It stopped the front end.
    delays: Callable[[Delivery], tuple[Culprit, Basis] | None] | None = None  # It delayed one request's output.
    finds: Callable[[Traffic], Finder | None] | None = None  # It shows in requests' times; None where none shows it.
    delays_only_first_token: bool = False  # It delays the first token and not the last, so its story has {ttft}.
    blames: BlameBy | None = None  # Its culprits are other requests, in this proportion.


def from_segment(segment: Segment, shares: Iterable[tuple[Culprit, float]]) -> list[Found]:
    found = [Found(ns, culprit) for culprit, ns in shares]
    segment.spare_ns -= sum(each.ns for each in found)
    return found


def timed_pauses(timeline: Timeline, curves: Mapping[str, Curve]) -> Iterable[Claim]:
    return [
        Claim(timeline.within(curve), process_culprit(process), exact=True)
        for process, curve in curves.items()
        if timeline.depends_on(process)
    ]


def front_end_stops(curves: Iterable[tuple[str, Curve]], basis: Basis = "measured") -> Iterable[Stop]:
    return [Stop(process_culprit(process), curve, basis) for process, curve in curves if process == FRONT_END]
