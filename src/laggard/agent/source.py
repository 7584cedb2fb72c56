"""What the agent knows of each connected process."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Annotated

import msgspec

from laggard.agent.assemble import OpenRequest, forget_oldest
from laggard.records import wire
from laggard.records.rows import Process
from laggard.runtime.codec import Label

MAX_RECORDERS = 128  # Past this the longest silent is forgotten, and its own `Tally.safe` stands in.


class Origin(msgspec.Struct):
    """The fact `origin` of a hello: where its process comes from. An older recorder tells none."""

    lineage: Annotated[list[Label], msgspec.Meta(max_length=64)] = []  # The process, its parent, and so on.
    family: Label = ""  # Shared by processes that are known to be of one engine.
    run: Label = ""  # Shared by what one `laggard run` started.
    named: Label = ""  # This and the next are what an agent last replied.
    left_behind: bool = False


@dataclass(eq=False)
class Source:
    process: Process
    changed: bool = False
    recorder: str = ""  # As its `Tally` names it.
    open: dict[int, OpenRequest] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)  # For its requests: the agent's, and over them its own.
    origin: Origin = field(default_factory=Origin)
    chosen_replica: str = ""  # The name that its user gave it.
    upstream: str = ""  # A proxy's, as host:port.
    serves: bool = False  # Whether it has taken a request.
    scheduler: int | None = None  # If it runs steps, which of its engine's schedulers it is.
    left_behind: bool = False  # A worker whose server has gone.
    goodbye: str = ""  # One of `records.endings`, if it said how it is ending.


class RequestCounter:
    """Counts each recorder's finished requests, so that those lost on the way here are known to the last one."""

    def __init__(self, spooled: Mapping[str, int]) -> None:
        self._heard = dict(spooled)

    def ended(self, recorder: str, requests: int = 1) -> None:
        if recorder:
            self._heard[recorder] = self._heard.pop(recorder, 0) + requests
            forget_oldest(self._heard, MAX_RECORDERS)

    def missed(self, tally: wire.Tally) -> int:
        """Its requests that never got here, or died with an earlier agent."""
        known = self._heard.get(tally.recorder, 0)
        if tally.requests > known:
            self.ended(tally.recorder, tally.requests - known)
        return max(0, tally.requests - max(known, tally.safe))

    def settled(self, waiting: Iterable[str]) -> dict[str, int]:
        """The counts without the requests that have not become rows yet. `waiting` names the recorder of each."""
        return dict(Counter(self._heard) - Counter(waiting))
