"""Why the slowest requests were slow. They are those at or above P99, and a share is of their time."""

from typing import Literal, TypedDict

from laggard.records.verdicts import Basis

CulpritKind = Literal["requests", "tenants", "ranks", "processes", "gpus", "replicas"]


class NamedCulprit(TypedDict):
    """To blame for part of a cause. `share` is of the slowest requests' time, as the cause's own share is."""

    name: str
    kind: CulpritKind
    tenant: str | None
    share: float


class Blame(TypedDict):
    """Who is behind one cause's part of one latency."""

    culprit: str | None  # The first of `culprits`.
    culprit_tenant: str | None
    culprits: list[NamedCulprit]
    basis: Basis | None


class TailCause(Blame):
    cause: str
    share: float  # End to end.
    shares: dict[str, float]  # By latency.
    culprits_of: str  # The latency that `culprits` are of.
    culprits_by_latency: dict[str, list[NamedCulprit]]
    p99_without_ms: dict[str, float]
    advice: str


class CostlyCulprit(TypedDict):
    """What one culprit cost over all causes, and the cause through which it cost most."""

    name: str
    ms: float
    cause: str


CostlyCulprits = dict[CulpritKind, list[CostlyCulprit]]


class Judged(TypedDict):
    """How much of one latency's tail has verdicts. `share` is of its requests or of its time, whichever is less."""

    requests: int
    unjudged: int
    share: float


class Difference(TypedDict):
    """How the slowest differ from the rest: in the share that has a label's `value`, or in a median."""

    field: str
    value: str | None
    slow: float
    rest: float
    sentence: str


class Tail(TypedDict):
    requests: int
    judged: dict[str, Judged]
    sampled: bool
    from_steps: bool
    own_shares: dict[str, float]  # Only of the latencies whose tail has enough verdicts.
    follows: str | None
    culprits: CostlyCulprits
    culprits_by_latency: dict[str, CostlyCulprits]
    sets_apart: list[Difference]


class Straggler(TypedDict):
    """A slow rank. `lost_ms` adds up what every request lost to it, not only the slowest."""

    rank: int
    gpu: str | None
    replica: str
    lost_ms: float
    basis: Basis
    why: str | None


class TailAnalysis(TypedDict):
    causes: list[TailCause]  # The largest end to end comes first.
    stragglers: list[Straggler]
    tail: Tail | None  # None if no request has a verdict.


def with_basis(cause: str, basis: Basis | None) -> str:
    """A cause's name as every reader shows it."""
    return f"{cause} (inferred)" if basis == "inferred" else cause
