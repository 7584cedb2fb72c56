"""Single requests, their verdicts and their batches. Times in `_ms` count from the request's start."""

from typing import Literal, NotRequired, TypedDict

from laggard.records.answers.legs import LegTime
from laggard.records.ids import Match
from laggard.records.rows import Leg, Observer, Outcome, Source
from laggard.records.verdicts import Charge


class MainCause(TypedDict):
    cause: str
    ms: float
    culprit: str | None


class RequestFacts(TypedDict):
    id: str
    outcome: Outcome
    start_ns: int
    end_ns: int
    observer: Observer
    model: str | None
    replica: str | None
    route: str | None
    tenant: str | None
    labels: dict[str, str]
    gpus: list[str]
    trace_id: str | None
    finish_reason: str | None
    http_status: int | None
    request_bytes: int | None
    prompt_tokens: int | None
    output_tokens: int | None
    cached_tokens: int | None
    preemptions: int | None
    attempts: int | None
    sources: list[Source]
    latency_ms: dict[str, float | None]
    main_cause: MainCause | None


class SlowRequest(RequestFacts):
    kept: str | None  # Why its trace was kept.
    cause_ms: float | None  # What the cause or the culprit that was asked about added.


class SlowList(TypedDict):
    requests: list[SlowRequest]
    total: int  # On all pages.


class Matches(TypedDict):
    by: Match | None
    requests: list[RequestFacts]  # The latest first.
    more: bool


class Explanation(TypedDict):
    """A verdict with its story. `own_ms` and `version` are None for a request that has none yet."""

    id: str
    latency_ms: float
    own_ms: float | None
    causes: list[Charge]
    story: str
    outcome: Outcome
    tenant: str | None
    replica: str | None
    ttft_ms: float | None
    end_ns: int
    version: int | None
    legs: NotRequired[list[LegTime]]  # Only of a call that has them.


class Explanations(TypedDict):
    verdicts: list[Explanation]
    next_ns: int | None  # Where the next page begins.
    unjudged: NotRequired[int]  # This and the next come with the slowest requests, and are of the whole range.
    last_ns: NotRequired[int | None]


class PhaseSpan(TypedDict):
    phase: str
    start_ms: float
    ms: float


class Chunks(TypedDict):
    reason: str
    streamed: bool
    chunk_ms: list[float]
    gap_ms: list[float]
    chunk_tokens: list[int]


class TracedLeg(TypedDict):
    leg: Leg
    id: str
    replica: str | None
    spans: list[PhaseSpan]


class TracedRequest(RequestFacts):
    verdict: Explanation | None
    spans: list[PhaseSpan]
    legs: list[TracedLeg]
    trace: Chunks | None


class TypicalRequest(TracedRequest):
    median_of: int
    gap_ms: float | None


class Stretch(TypedDict):
    stretch: str
    spans: list[tuple[float, float]]
    ms: float
    parts: dict[str, float]  # By cause, with its own work.


class GapsInTime(TypedDict):
    source: Literal["trace", "steps"]
    longest_of: int
    at_ms: list[float]
    gap_ms: list[float]


class GapsBySize(TypedDict):
    source: Literal["sketch"]
    gap_ms: list[float]
    counts: list[int]


class BatchMember(TypedDict):
    id: str
    end_ns: int | None  # This and the next are None for one that only steps name.
    start_ms: float | None
    tenant: str | None
    prompt_tokens: int | None
    output_tokens: int | None
    ms: dict[str, float]  # By what it did.
    blamed_ms: dict[str, float]  # By cause.
    pieces: list[tuple[float, float, str]] | None  # From, to, and what it did. None for one that is not drawn.
    culprit: bool


class BatchMembers(TypedDict):
    window_ms: list[float]
    others: int
    members: list[BatchMember]  # The request itself comes first.


class Batch(BatchMembers):
    from_steps: bool
    whole: bool
    steps_lost: bool
    capped: bool


class RequestInContext(TracedRequest):
    kept: str | None
    stretches: list[Stretch]
    gaps: GapsInTime | GapsBySize | None
    typical: TypicalRequest | None
    batch: Batch | None  # Of a call with legs, that around its decode leg.
    prefill_batch: Batch | None


class FoundRequest(TypedDict):
    request: RequestInContext | None
