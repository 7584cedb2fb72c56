"""A span, cut down to what Laggard reads."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum

from laggard.records.rows import Request

Value = str | int | float | bool
_MAX_NUMBER = 2**40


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

    def text(self, *keys: str) -> str:
        """The first of these attributes that it has."""
        return next((str(self.attributes[key]) for key in keys if self.attributes.get(key, "") != ""), "")

    def number(self, *keys: str) -> float | None:
        """None unless it is finite and not negative. Some SDKs send numbers as strings."""
        try:
            value = float(self.text(*keys))
        except ValueError:
            return None
        return value if 0 <= value <= _MAX_NUMBER else None

    def count(self, *keys: str) -> int | None:
        value = self.number(*keys)
        return int(value) if value is not None and value.is_integer() else None


def span_keys(row: Request) -> list[str]:
    """Its spans as `trace/span`, since a span's id is unique only within its trace."""
    return [span if "/" in span else f"{row.trace_id}/{span}" for span in row.span_ids]


def span_ids_of(rows: Iterable[Request], trace_id: str) -> list[str]:
    """For the row that these become. Only the spans of other traces than its own name theirs."""
    return [key.removeprefix(f"{trace_id}/") for row in rows for key in span_keys(row)]
