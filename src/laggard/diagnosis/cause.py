"""What a cause is: the hooks through which it claims time, its traits, and the words that tell of it.

The rest of the diagnosis calls these hooks and names no cause. A hook that raises costs only its own cause's part.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from laggard.diagnosis.arrays import Array, Curve
from laggard.diagnosis.evidence import Evidence, process_culprit
from laggard.diagnosis.inferred.own_work import Segment
from laggard.diagnosis.inferred.traffic import Traffic
from laggard.diagnosis.model.cost import CostTerm
from laggard.diagnosis.model.limits import Limits
from laggard.diagnosis.model.shares import BlameBy
from laggard.diagnosis.model.timeline import Timeline
from laggard.records.colours import Look
from laggard.records.engines import FRONT_END, SCHEDULER
from laggard.records.rows import Request
from laggard.records.verdicts import UNEXPLAINED, Basis, Behind, Culprit

if TYPE_CHECKING:
    from laggard.diagnosis.front_end import FrontEnd
    from laggard.diagnosis.model.ledger import Ledger

Metric = Literal["e2e", "ttft", "gap"]
NO_TOKENS = "no tokens"  # In place of an engine's name: any whose model generates none, and so needs no KV cache.


@dataclass(frozen=True, eq=False)
class Claim:
    """Time that a cause asks for, in each tick."""

    ns: Array
    culprit: Culprit = field(default_factory=lambda: Culprit())
    basis: Basis = "measured"
    exact: bool = False  # It was timed. Otherwise `ns` is a bound, granted only where steps were slow for their work.
    behind: str = ""  # The name of a cause that led to this one.
    brief: bool = False  # A wait for the running step to end, which explains no more than that.
    subject: str = ""


class BatchWork(NamedTuple):
    """For each of some requests' stays in the batch, the work in its steps that it would not have needed alone."""

    others_prefill_ns: Array
    others_decode_ns: Array
    repeated_prefill_ns: Array  # Its own, after an eviction.


class Stop(NamedTuple):
    """When the front end, or the scheduler that sends it output, stood still."""

    culprit: Culprit
    curve: Curve
    basis: Basis = "measured"
    subject: str = ""


class OwnWait(NamedTuple):
    """A recorded wait of the request that is being judged. Times count from the evidence's origin."""

    start: float
    end: float
    cause: "Cause | None"  # None if no cause claims its kind.
    subject: str
    culprit: Culprit
    basis: Basis = "measured"


class Delivery(NamedTuple):
    """Output that was ready long before the client had it."""

    request: Request
    ns: float
    silence: float  # The longest share of that time in which the front end did nothing for anyone else.
    evidence: Evidence


class Breakdown(NamedTuple):
    """How one of a request's latencies is divided so far, after the steps and the front end have been asked."""

    request: Request
    metric: Metric
    start: float
    end: float
    waited: tuple[float, float]  # From its hand-over until it was served, or else its first chunk.
    parts: dict[str, float]  # Nanoseconds by cause, with OWN and UNEXPLAINED.
    own_prefill_ns: float
    segments: list[Segment]  # Empty where there are steps.
    causes: Sequence["Cause"]  # Every cause, whether or not it has a part.


class Found(NamedTuple):
    """Time that a cause takes over, as far as there is any."""

    ns: float
    culprit: Culprit
    basis: Basis = "inferred"
    taken_from: str = UNEXPLAINED
    also_from: str = ""
    subject: str = ""
    hides: tuple[float, float] | None = None  # A wait for one token within this gap, which has causes of its own.


Finder = Callable[[Breakdown], Iterable[Found]]


class Loss(NamedTuple):
    """All that one request lost to one cause."""

    ns: float
    culprits: list[Culprit]
    stretches: list[tuple[float, float]]  # Pairs of positions in the ledger's timeline.
    ledger: "Ledger | None"
    front_end: "FrontEnd"
    traffic: Traffic
    request: Request
    sources: Sequence[tuple[Claim | Stop | Found | OwnWait, float]]  # With the time that each was granted.


class Words(NamedTuple):
    story: str
    advice: str


@dataclass(frozen=True, eq=False)
class Cause:
    name: str
    look: Look
    title: str  # Fits "behind that was …" and "… is mostly …".
    story: str  # With {time} and {who}.
    advice: str  # A {setting} of `records.engines` becomes the engine's flag and its present value.
    about: str = ""  # A clause with {subject}, which follows the story and the advice where there is a subject.
    # By subject, where that changes what to say. A subject "VARIANT: MORE" has that variant, and MORE for `about`.
    variants: Mapping[str, Words] = field(default_factory=dict)
    advice_on: Mapping[str, str] = field(default_factory=dict)  # By an engine's name or NO_TOKENS, where it differs.

    follows: Literal["load", "fault"] = "fault"
    # Says which phases it can delay. `admission` keeps a request in the waiting queue.
    acts_on: Literal["engine", "admission", "ranks", "front_end", "delivery", "retry", "routing"] = "engine"
    blames: BlameBy | None = None  # Its culprits are other requests, in this proportion.
    after_eviction: bool = False  # It gets all of an evicted request's waiting, whichever limit kept it out.
    # Any other than `e2e` delays output and not its end. Its story then has {ttft}, or {delays} for both parts.
    shows_in: Literal["e2e", "ttft", "max_gap"] = "e2e"

    # With steps.
    holds: Callable[[Timeline], Iterable[Claim]] | None = None  # It held up whole steps.
    waits: Callable[[Limits], Iterable[Claim]] | None = None  # It kept requests out of steps.
    in_batch: Callable[[BatchWork], Array] | None = None  # This part of the work in a request's steps is its doing.
    cost_terms: Sequence[CostTerm] = ()  # It adds this work to steps, and each member loses the learned cost.
    # Without steps. It shows in requests' own times. None means that no request shows it.
    infers: Callable[[Traffic], Finder | None] | None = None
    # With or without.
    own_wait: str = ""  # It gets the time of a request's recorded waits of this kind. Its story may have {subject}.
    finds: Callable[[Traffic], Finder | None] | None = None  # As `infers`, for what steps do not show.
    stops: Callable[[Evidence], Iterable[Stop]] | None = None  # It stopped the front end.
    delays: Callable[[Delivery], tuple[Culprit, Basis] | None] | None = None  # It delayed one request's output.
    behind: Callable[[Loss], Behind | None] | None = None  # What led to it.
    subject: Callable[[Loss], str] | None = None  # What it was about, for {subject} in its story.
    culprits: Callable[[Loss], list[Culprit]] | None = None  # In place of those that its claims name.

    def words(self, subject: str, engine: str = "", has_tokens: bool = True) -> Words:
        if variant := self.variants.get(subject.partition(": ")[0]):
            return variant
        usual = self.advice if has_tokens else self.advice_on.get(NO_TOKENS, self.advice)
        return Words(self.story, self.advice_on.get(engine, usual))

    def clause_about(self, subject: str) -> str:
        variant, _, more = subject.partition(": ")
        named = more if variant in self.variants else subject
        return self.about.format(subject=named) if named else ""


def from_segment(segment: Segment, shares: Iterable[tuple[Culprit, float]]) -> list[Found]:
    """Also takes the shares out of the segment's spare time, so that no later cause gets them."""
    found = [Found(ns, culprit) for culprit, ns in shares]
    segment.spare_ns -= sum(each.ns for each in found)
    return found


def timed_pauses(timeline: Timeline, curves: Mapping[str, Curve]) -> Iterable[Claim]:
    return [
        Claim(timeline.within(timeline.own_pauses(process, curve)), process_culprit(process), exact=True)
        for process, curve in curves.items()
        if timeline.depends_on(process)
    ]


def front_end_stops(
    curves: Iterable[tuple[str, Curve]], basis: Basis = "measured", subject: str = ""
) -> Iterable[Stop]:
    """Keeps only the stops of the processes that output passes through."""
    senders = (FRONT_END, SCHEDULER)
    return [Stop(process_culprit(process), curve, basis, subject) for process, curve in curves if process in senders]
