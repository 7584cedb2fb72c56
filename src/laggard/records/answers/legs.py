"""Calls whose prefill and decode ran on separate engines."""

from typing import Literal, TypedDict

Place = Literal["prefill", "router", "transfer", "decode"]


class LegTime(TypedDict):
    """The call's time that one leg answers for. The decode leg's includes the transfer, and neither's the router."""

    leg: Literal["prefill", "decode"]
    replica: str | None
    ms: float
    own_ms: float | None


class PlaceTime(TypedDict):
    """The mean time lost there. `share` is of all that the slowest requests took longer than the others."""

    tail_ms: float
    others_ms: float
    share: float


class Pools(TypedDict):
    """Where the tail of one latency is made."""

    makes_the_tail: Place | None  # None if no place has most of it.
    places: dict[Place, PlaceTime]
