"""A span, cut down to what Laggard reads."""

from dataclasses import dataclass, field
from enum import IntEnum

Value = str | int | float | bool


class Kind(IntEnum):
    UNSPECIFIED = 0
    INTERNAL = 1
    SERVER = 2
    CLIENT = 3
    PRODUCER = 4
    CONSUMER = 5


@dataclass(slots=True)
class Span:
    """It is stored while it waits to be joined, so it holds only attributes that are known to carry no user's text."""

    trace_id: str  # Ids are lower-case hex.
    span_id: str
    parent_id: str
    name: str
    start_ns: int
    end_ns: int
    kind: Kind = Kind.UNSPECIFIED
    failed: bool = False
    service: str = ""
    replica: str = ""  # The pod, host or instance that sent it.
    attributes: dict[str, Value] = field(default_factory=dict)
    events: dict[str, int] = field(default_factory=dict)  # When each of the known events first happened.
