"""What an answer on a range lacks."""

from typing import Literal, TypedDict


class Behind(TypedDict):
    """A source whose data is not yet stored up to the end of the range."""

    source: Literal["agent", "spans", "join", "proxy"]
    name: str | None
    host: str | None
    stored_until_ns: int
    behind_s: float
    silent_s: int
    replaced: bool  # Another agent has its name now.


class Lacking(TypedDict):
    behind: list[Behind]
    dropped_requests: int


class Completeness(Lacking):
    summary: str  # Empty if nothing is known to be missing.
    now_ns: int
    agents_heard: int  # In the last few seconds.
