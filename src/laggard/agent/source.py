"""One connected process."""

from dataclasses import dataclass, field
from typing import Annotated

import msgspec

from laggard.agent.assemble import OpenRequest
from laggard.records.rows import Process
from laggard.runtime.codec import Label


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
    goodbye: str = ""  # How it said that it is ending.
