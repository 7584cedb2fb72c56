"""Who reports, what the store holds, and what cannot be seen."""

from typing import TypedDict

from laggard.records.answers.completeness import Behind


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
