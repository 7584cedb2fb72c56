"""Who reports, what the store holds, what cannot be seen, and what an answer on a range lacks."""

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


class TableExtent(TypedDict):
    rows: int
    first_ns: int | None
    last_ns: int | None


class Heard(TypedDict):
    age_s: float | None  # None if it never was.


class HeardAgent(TypedDict):
    """The JSON has every field of `rows.AgentStatus`. These are the ones that Laggard reads."""

    t_ns: int
    agent: str
    host: str
    recording_on: bool
    stopping: bool
    spool_bytes: int
    host_ns: int | None
    age_s: float


class HeardProcess(TypedDict):
    """The JSON has every field of `rows.Process`. These are the ones that Laggard reads."""

    process: str
    replica: str
    gpu: str
    engine: str
    version: str
    model: str
    device: str
    not_visible: list[str]
    age_s: float


class Dropped(TypedDict):
    stage: str
    count: int
    sentence: str


class Health(TypedDict):
    store: str
    tables: dict[str, TableExtent]  # This and the next are of the whole store.
    sources: dict[str, Heard]
    agents: list[HeardAgent]
    behind: list[Behind]
    processes: list[HeardProcess]
    dropped: list[Dropped]


class Visibility(TypedDict):
    not_visible: list[str]


class Stored(TypedDict):
    """When the store's first and last requests ended."""

    first_ns: int
    last_ns: int


class Context(TypedDict):
    """What a reader needs beside any answer: whether it is a recording, what to filter by, and when there are rows."""

    recording: str | None
    filters: dict[str, list[str]]
    stored: Stored | None
