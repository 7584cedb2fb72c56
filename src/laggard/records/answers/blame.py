"""Why some requests were slow, who was behind it, and what to do."""

from typing import Literal, NotRequired, TypedDict

from laggard.records.verdicts import Basis

CulpritKind = Literal["requests", "tenants", "ranks", "processes", "gpus", "replicas"]


class NamedCulprit(TypedDict):
    """To blame for part of a cause. `share` is of the slowest requests' time, as the cause's own share is."""

    name: str
    kind: CulpritKind
    tenant: str | None
    share: float
    label: str  # So that one can act on it: `tenant rag, a 2,101-token prompt (cmpl-135d)`.


class Underlying(TypedDict):
    """What led to a cause."""

    cause: str
    title: str
    basis: Basis
    culprit: str | None  # Its label.


class Blame(TypedDict):
    """Who is behind one cause's part of one latency."""

    culprit: str | None  # The first of `culprits`.
    culprit_tenant: str | None
    culprits: list[NamedCulprit]
    basis: Basis | None
    behind: Underlying | None
    overload: bool  # They waited for a healthy engine, and nobody sent more than usual.


class Offered(TypedDict):
    """One of the remedies that a piece of advice names."""

    words: str
    raises: str | None  # A setting, by its name in `records.engines`.
    lowers: str | None


class Advice(TypedDict):
    advice: str
    remedies: NotRequired[list[Offered]]  # Where it offers a choice.


class Why(Blame, Advice):
    """The main reason why some requests were slow. It may be `own work` or `unexplained`."""

    cause: str  # For an objective also `failed`, `cancelled` or `running`, if most of the bad requests were that.
    share: float  # For those three it is of the bad requests, and otherwise of the slow requests' time.
    title: str  # The cause in words.


class Widespread(Why):
    """A cause that took much of the time of many requests, in the tail or not. `share` is of their time."""

    requests: int
