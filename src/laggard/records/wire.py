"""What a recorder and its agent say over the Unix socket.

The recorder sends lines of JSON, each a list of `[kind, fields]`. Times are the host's monotonic clock.
A later version may only add kinds, or fields with defaults at the end. An agent then reads any older recorder.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from laggard.records.rows import Leg, Outcome

VERSION = 2
MAX_LINE_BYTES = 4 << 20
MAX_SEQUENCES = 1024  # Listed for one request.
BATCH_MEDIA_TYPE = "application/vnd.laggard.batch"  # Of what the agent sends on: see `codec`.
CLOCK_HEADER = "Laggard-Now-Ns"  # On each of the collector's answers: its time, for agents to set theirs by.

SOCKET_ENV = "LAGGARD_SOCKET"
REPLICA_ENV = "LAGGARD_REPLICA"
LABELS_ENV = "LAGGARD_LABELS"
TENANT_HEADER_ENV = "LAGGARD_TENANT_HEADER"
SAMPLE_COLLECTIVES_ENV = "LAGGARD_SAMPLE_COLLECTIVES"
RUN_ENV = "LAGGARD_RUN"  # Tells what one `laggard run` started from what another did.
FAMILY_ENV = "LAGGARD_FAMILY"  # A plugin sets it in an engine's first process, for those that this one starts.

# These carry keys, which are never stored.
SECRET_HEADERS = frozenset({"authorization", "proxy-authorization", "cookie", "api-key", "x-api-key"})


class Hello(NamedTuple):
    """First on a connection, and again when a fact changes."""

    version: int
    # Fields of `rows.Process`; and `origin`, `labels`, `upstream`, `scheduler` and `goodbye`, as in `agent.source`.
    # An agent passes over a fact that it does not know, but counts an unknown kind of event as unreadable.
    facts: dict[str, Any]


class Opened(NamedTuple):
    """A request began, or more is known of it."""

    key: int  # Unique in its process, which a client's id is not.
    id: str
    start_ns: int
    model: str
    route: str
    tenant: str
    prompt_tokens: int | None
    engine_ids: Sequence[str]
    submitted_ns: int | None
    adapter: str = ""  # These are as in `rows.Request`.
    n: int | None = None
    sampling: Sequence[str] = ()
    logprobs: int | None = None
    stream_interval: int | None = None
    leg: Leg = ""
    leg_key: str = ""


class Chunks(NamedTuple):
    """A part of a long request's output, so that no event is large."""

    key: int
    offset: int  # Chunks before these; a mismatch shows a lost part.
    chunk_ns: Sequence[int]
    chunk_tokens: Sequence[int]


class Ended(NamedTuple):
    """Enough for a row by itself, in case all else about the request was dropped."""

    opened: Opened
    chunks: Chunks
    end_ns: int
    outcome: Outcome
    finish_reason: str = ""
    http_status: int | None = None
    traceparent: str = ""
    request_bytes: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    max_tokens: int | None = None
    first_scheduled_ns: int | None = None
    first_token_ns: int | None = None
    last_token_ns: int | None = None
    frontend_done_ns: int | None = None
    attempts: int | None = None  # With several, `opened.start_ns` is when the first began.
    attempt_ns: int | None = None
    failed_upstream: str = ""
    client_wait_ns: int | None = None  # Only a proxy measures it.
    engine: str = ""  # What a proxy could tell from the response.


class Queued(NamedTuple):
    engine_id: str
    t_ns: int


class Stepped(NamedTuple):
    scheduler: str
    step: int
    previous_ns: int | None  # When the step before began, recorded or not. It dates a hole in the numbers.
    start_ns: int
    scheduled_ns: int | None
    executed_ns: int | None
    end_ns: int
    full: bool
    joins: Sequence[tuple[str, int, int, int | None]]  # Id, prefill, decode, context.
    leaves: Sequence[str]
    silent: Sequence[str]
    preempted: Sequence[str]
    finished: Sequence[str]  # Ids that no later step will hold.
    running: int | None
    waiting: int | None
    kv_usage: float | None
    deferred: int | None = None  # These are as in `rows.Step`.
    stopped_by: str = ""
    blocked: str = ""
    drafted: int | None = None
    accepted: int | None = None


class RankStepped(NamedTuple):
    scheduler: str
    step: int
    rank: int
    start_ns: int
    end_ns: int
    step_ns: int | None
    collective_ns: int | None
    collectives: int | None
    cpu_ns: int | None
    sampled_collective_ns: int | None = None


class Paused(NamedTuple):
    kind: str
    start_ns: int
    end_ns: int
    generation: int | None = None  # Only an older recorder sends this and the next. They are not stored.
    collected: int | None = None


class Waited(NamedTuple):
    sequence: str
    kind: str
    start_ns: int
    end_ns: int
    subject: str = ""


class Dropped(NamedTuple):
    events: int
    with_ends: bool = False  # Some were `Ended`, so requests that seem open may not be.


class Tally(NamedTuple):
    """First on a connection, and again after a finished request was dropped."""

    recorder: str  # Its own name, for as long as its process lives.
    requests: int  # Finished ones that it has sent or dropped until now, on any connection.
    safe: int  # The last `Reply.requests` that it heard.


class Sampled(NamedTuple):
    """A recorded host or GPU sample, played back. Its time is the epoch's."""

    table: str
    row: dict[str, Any]


class Switch(NamedTuple):
    """Asks the agent to turn recording on or off in all its recorders; None only asks how it stands."""

    on: bool | None


class Exited(NamedTuple):
    """From `laggard run`, when its command has ended. It is sent only to an agent whose `Reply` has a `replica`."""

    run: str
    pid: int
    status: int  # The exit code, or minus the number of the signal that ended it.
    asked_to_stop: bool


class Reply(NamedTuple):
    """The agent's line back, as a bare list."""

    on: bool
    safe: int  # Events of this connection that have reached the spool, with those that `Dropped` stood for.
    requests: int = 0  # Of its `Tally`: those that the spool holds, or counts as dropped.
    # The name that the agent gave this process. The claim to it comes along as a file descriptor: see `agent.replicas`.
    replica: str = ""
    left_behind: bool = False  # It has outlived its server, and must give up the claim.


EVENTS: dict[str, type[Any]] = {
    "hello": Hello,
    "open": Opened,
    "chunks": Chunks,
    "end": Ended,
    "queued": Queued,
    "step": Stepped,
    "rank": RankStepped,
    "pause": Paused,
    "wait": Waited,
    "dropped": Dropped,
    "tally": Tally,
    "sample": Sampled,
    "switch": Switch,
    "exited": Exited,
}
KINDS = {event: kind for kind, event in EVENTS.items()}

# A kind and its fields, as sent. Busy code makes these itself: a plain tuple costs half as much to make and to encode.
# Fields with defaults may be left off the end.
Pair = tuple[str, tuple[Any, ...]]


def _plain(value: Any) -> Any:
    """NumPy scalars become numbers. Nothing else is touched: reading a tensor could wait for its GPU."""
    return value.item() if type(value).__module__ == "numpy" and not value.shape else None


_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, allow_nan=False, default=_plain).encode


def pair(event: tuple[Any, ...]) -> Pair:
    return KINDS[type(event)], event


def line_of_pairs(pairs: list[Pair]) -> bytes:
    return _encode(pairs).encode() + b"\n"


def line(events: Sequence[tuple[Any, ...]]) -> bytes:
    return line_of_pairs(list(map(pair, events)))
