"""The stored records.

Times are epoch nanoseconds. An unmeasured number is None and an unknown label is "". Each field is a column of the
table of the same name in `store/schema/tables.py`.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

Outcome = Literal["completed", "failed", "cancelled", "running"]
Observer = Literal["client", "server"]
# What saw a request: the SDK or plugin, the engine's spans, the proxy, an application's spans, a client's own file.
Source = Literal["recorder", "spans", "proxy", "app", "client"]
# `relative`: only differences between requests' times mean anything. `none`: only those within one request do.
Clock = Literal["epoch", "relative", "none"]
# Where separate engines serve the prefill and the decode of one call.
Leg = Literal["", "prefill", "decode"]
OUTCOMES: tuple[str, ...] = get_args(Outcome)

MAX_LABEL_CHARS = 256
PROXY = "proxy"  # The name of its process.
UNTIMED = "untimed"  # The finish reason of a completed request whose end was not measured.
NO_DECODE_LEG = "no decode leg"  # The finish reason of a call that no decode engine was seen to take on.
RUN = "run"  # The label that tells the runs of one file apart.

# Kinds of `Wait`. The subject of the first is a hash of the schema, and that of the second is the adapter's name.
GRAMMAR, ADAPTER, REMOTE_KV = "grammar", "adapter", "remote_kv"
MODEL_LOAD = "model_load"  # Another kind, which is also its own subject: the engine loaded the model for it.
# Subjects of REMOTE_KV, where the engine knows: the decode engine has no blocks for it yet, or its bytes are in flight.
BLOCKS, WIRE = "blocks", "wire"
# Values of `Step.stopped_by`. PAUSED is also a kind of `Pause`, and OTHER a kind of `Wait`.
SLOTS, TOKEN_BUDGET, KV_CACHE, PAUSED, OTHER = "slots", "token_budget", "kv_cache", "paused", "other"


@dataclass(slots=True)
class Request:
    """One call to a model, however many sequences or attempts it became."""

    id: str
    start_ns: int
    end_ns: int  # For a running request, when it was last seen.
    outcome: Outcome = "completed"
    observer: Observer = "server"  # Who saw start, end and the chunks.
    sources: list[Source] = field(default_factory=list)
    clock: Clock = "epoch"
    replica: str = ""
    model: str = ""
    route: str = ""
    tenant: str = ""
    labels: dict[str, str] = field(default_factory=dict)
    gpus: list[str] = field(default_factory=list)
    engine_ids: list[str] = field(default_factory=list)  # Its names in steps; empty means its own id.
    trace_id: str = ""
    parent_span_id: str = ""
    span_ids: list[str] = field(default_factory=list)  # The spans that it was read from.
    finish_reason: str = ""
    http_status: int | None = None
    request_bytes: int | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    max_tokens: int | None = None
    preemptions: int | None = None
    attempts: int | None = None
    failed_upstream: str = ""  # Where the attempt before the last one went.
    attempt_ns: int | None = None  # The last of several attempts began.
    arrival_ns: int | None = None  # The front end began on it.
    submitted_ns: int | None = None  # The front end handed it to the scheduler.
    queued_ns: int | None = None  # The scheduler took it in, which it does only between steps.
    first_scheduled_ns: int | None = None
    first_token_ns: int | None = None
    inputs_ready_ns: int | None = None  # This and the next are for a model without tokens.
    outputs_ready_ns: int | None = None
    last_token_ns: int | None = None  # Or, without tokens, the end of post-processing.
    frontend_done_ns: int | None = None  # The front end had processed its last token.
    first_chunk_ns: int | None = None  # The observer saw its first output.
    max_gap_ns: int | None = None
    max_gap_end_ns: int | None = None
    gap_bins: list[int] = field(default_factory=list)  # A sketch of all its gaps: see `sketch`.
    gap_counts: list[int] = field(default_factory=list)
    collective_ns: int | None = None  # Over its steps, the mean of the ranks.
    client_wait_ns: int | None = None  # A proxy had output for its client, who did not take it.
    adapter: str = ""  # The LoRA adapter that it ran with.
    n: int | None = None  # Sequences for each prompt. None: the engine did not say what it asks of sampling.
    # What it asks for beyond the likeliest token: `random`, `top_k`, `top_p`, `min_p`, `seed`, `penalties`,
    # `token_filter` (a bias, or allowed or banned tokens), `structured`, `logprobs` and `prompt_logprobs`.
    sampling: list[str] = field(default_factory=list)
    logprobs: int | None = None  # With `logprobs`: alternatives for each token. None there means the whole vocabulary.
    drafted_tokens: int | None = None  # Speculative tokens that its steps checked. None without any.
    accepted_tokens: int | None = None  # Those of them that became output.
    stream_interval: int | None = None  # After the first chunk, the engine holds output until it has this many tokens.
    # What the first chunk held, and the one that ended the longest gap, as they left the engine.
    first_chunk_tokens: int | None = None
    max_gap_tokens: int | None = None
    # Steps that gave it tokens before the first chunk, and within that gap. One speculative step gives several.
    first_chunk_steps: int | None = None
    max_gap_steps: int | None = None
    engine: str = ""  # What served it, where its spans, its response or its file show that. As in `Process`.
    ensemble_step: str = ""  # Of an ensemble of models, the one that its marks are of.
    leg: Leg = ""  # The row is of this leg alone.
    leg_key: str = ""  # What the two legs of its call share.
    # A call with legs is the row of its decode leg, begun earlier. These tell of its prefill leg: see `records.legs`.
    prefill_replica: str = ""
    prefill_id: str = ""
    prefill_row_ns: int | None = None  # The end of that leg's row in `legs`, on its own clock.
    prefill_start_ns: int | None = None
    prefill_submitted_ns: int | None = None
    prefill_scheduled_ns: int | None = None
    prefill_token_ns: int | None = None
    prefill_end_ns: int | None = None
    decode_start_ns: int | None = None

    @property
    def sequences(self) -> list[str]:
        return self.engine_ids or [self.id]


OF_PREFILL_LEG = (
    *("prefill_start_ns", "prefill_submitted_ns", "prefill_scheduled_ns", "prefill_token_ns", "prefill_end_ns"),
)
INSTANTS = (  # A request's points in time, as against its lengths of time.
    *("start_ns", "end_ns", "attempt_ns", "arrival_ns", "submitted_ns", "queued_ns", "first_scheduled_ns"),
    *("first_token_ns", "inputs_ready_ns", "outputs_ready_ns", "last_token_ns", "frontend_done_ns"),
    *("first_chunk_ns", "max_gap_end_ns", *OF_PREFILL_LEG, "decode_start_ns"),
)


@dataclass(slots=True)
class Trace:
    """When each piece of one request's output was seen. Its spans follow from the request's row."""

    id: str
    end_ns: int  # With the id, this finds the request: clients may reuse an id.
    replica: str = ""
    reason: Literal["slow", "failed", "sample", "file"] = "file"
    streamed: bool = True  # False: the times are the scheduler's tokens, since nothing was streamed.
    chunk_ns: list[int] = field(default_factory=list)
    chunk_tokens: list[int] = field(default_factory=list)


@dataclass(slots=True)
class Step:
    """One scheduler step. Who was in it is told as changes from the step before: see `batches`."""

    step: int
    start_ns: int
    end_ns: int
    replica: str = ""
    scheduler: str = ""  # One life of one scheduler; step numbers count within it.
    scheduled_ns: int | None = None
    executed_ns: int | None = None
    full: bool = False  # The joins list every member.
    join_ids: list[str] = field(default_factory=list)
    join_prefill: list[int] = field(default_factory=list)
    join_decode: list[int] = field(default_factory=list)
    join_context: list[int | None] = field(default_factory=list)
    leaves: list[str] = field(default_factory=list)
    silent: list[str] = field(default_factory=list)  # Members that got no token.
    preempted: list[str] = field(default_factory=list)
    running: int | None = None
    waiting: int | None = None
    kv_usage: float | None = None
    deferred: int | None = None  # Those of `waiting` that have a `Wait` of their own. None: the engine does not say.
    stopped_by: str = ""  # What kept out the next of the others, such as SLOTS. "" if there was none.
    blocked: str = ""  # With KV_CACHE: the sequence at the head of the queue, which did not fit.
    drafted: int | None = None  # Speculative tokens among its members' decode tokens. None without any.
    accepted: int | None = None  # Those of them that were kept.


@dataclass(slots=True)
class RankStep:
    """One rank's part of a step."""

    step: int
    rank: int
    start_ns: int  # Start and end are the host's; on a GPU they span only the launch.
    end_ns: int
    replica: str = ""
    scheduler: str = ""
    gpu: str = ""
    step_ns: int | None = None  # By CUDA events on a GPU, by the host's clock on a CPU.
    collective_ns: int | None = None  # None unless every collective of the step was timed.
    collectives: int | None = None
    cpu_ns: int | None = None
    sampled_collective_ns: int | None = None  # One collective of the step, timed on the GPU.


@dataclass(slots=True)
class Pause:
    """A process stood still: `gc`, `compile`, `loop_lag` on the front end's event loop, or `paused` on command."""

    process: str
    kind: str
    start_ns: int
    end_ns: int
    replica: str = ""


@dataclass(slots=True)
class Wait:
    """One sequence could not be scheduled, for a reason of its own. A long wait is told in several rows."""

    sequence: str
    kind: str  # A cause claims it by this: see `Cause.own_wait`.
    start_ns: int
    end_ns: int
    replica: str = ""
    subject: str = ""  # What it waited for.


@dataclass(slots=True)
class HostSample:
    """An engine process seen from outside. Counters are cumulative."""

    t_ns: int
    process: str
    replica: str = ""
    pid: int | None = None
    state: str = ""  # As in ps: R, S, D, T, Z.
    cpu_ns: int | None = None  # This and the next are the main thread's.
    runqueue_wait_ns: int | None = None
    process_cpu_ns: int | None = None
    throttled_ns: int | None = None  # Its cgroup's.
    rival: str = ""  # While it waits for a CPU, the outside process that uses most of its CPUs.


@dataclass(slots=True)
class Gauge:
    """One scrape of an engine's own metrics. Fields that end in `_total` are cumulative."""

    t_ns: int
    replica: str = ""
    running: int | None = None
    waiting: int | None = None
    kv_usage: float | None = None  # From 0 to 1.
    preemptions_total: int | None = None
    prefix_hits_total: int | None = None
    prefix_queries_total: int | None = None
    engine: str = ""  # Whose names the page has.


@dataclass(slots=True)
class Flow:
    """One request to an application, with its model calls inside. The lists run in parallel and add up to its time."""

    id: str  # The trace's.
    start_ns: int
    end_ns: int
    outcome: Outcome = "completed"
    service: str = ""
    route: str = ""
    phases: list[str] = field(default_factory=list)
    phase_ms: list[float] = field(default_factory=list)
    budget_ms: list[float | None] = field(default_factory=list)
    total_budget_ms: float | None = None
    request_ids: list[str] = field(default_factory=list)


@dataclass(slots=True)
class GpuSample:
    """One reading of one GPU. Fields that end in `_total` are cumulative."""

    t_ns: int
    uuid: str
    host: str = ""
    name: str = ""
    index: int | None = None
    sm_clock_mhz: int | None = None
    max_sm_clock_mhz: int | None = None
    memory_clock_mhz: int | None = None
    temperature_c: int | None = None
    memory_temperature_c: int | None = None
    power_w: float | None = None
    power_limit_w: float | None = None
    utilization_percent: int | None = None
    memory_utilization_percent: int | None = None
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    throttle_mask: int | None = None  # NVML's bits: see `throttle`.
    power_cap_ns_total: int | None = None
    sync_boost_ns_total: int | None = None
    sw_thermal_ns_total: int | None = None
    hw_thermal_ns_total: int | None = None
    power_brake_ns_total: int | None = None
    ecc_corrected_total: int | None = None
    ecc_uncorrected_total: int | None = None
    pids: list[int] = field(default_factory=list)
    mig_uuids: list[str] = field(default_factory=list)


@dataclass(slots=True)
class GpuEvent:
    """`xid` (with its code), `ecc_corrected`, `ecc_uncorrected`, `lost`, or `hung` when NVML stops answering."""

    t_ns: int
    uuid: str
    kind: str
    host: str = ""
    code: int | None = None


@dataclass(slots=True)
class Process:
    """What an engine process says of itself, repeated while it lives."""

    t_ns: int
    process: str  # `api`, `engine`, `worker<rank>` or `proxy`.
    replica: str = ""
    host: str = ""
    pid: int | None = None
    started_ns: int | None = None
    rank: int | None = None
    gpu: str = ""
    engine: str = ""
    version: str = ""
    model: str = ""
    device: str = ""
    settings: dict[str, str] = field(default_factory=dict)  # By the engine's flag, such as `--max-num-seqs`.
    not_visible: list[str] = field(default_factory=list)
    recording: str = ""  # Set when this is a recording played back, to say what of.
    ended: str = ""  # On its last row, once it is gone: one of `records.endings`.
    paused: bool = False  # Its scheduler was told to pause or to sleep, so it takes no steps.
    labels: dict[str, str] = field(default_factory=dict)  # Those that its requests get.


@dataclass(slots=True)
class AgentStatus:
    """An agent's heartbeat. The requests running at that moment have `t_ns` as their `end_ns`."""

    t_ns: int
    agent: str
    recording_on: bool = True
    running: int = 0
    spool_bytes: int = 0
    not_visible: list[str] = field(default_factory=list)
    host: str = ""  # The agents of an engine on several hosts share one name.
    stopping: bool = False  # Its goodbye: the last heartbeat of an agent that stops in good order.
    spool: str = ""  # Tells apart two agents of one name and host.
    sent_until_ns: int | None = None  # Every request that ended before this is in this batch or an earlier one.
    proxy_open_ns: int | None = None  # With a proxy: no call that it still forwards began before this.
    host_ns: int | None = None  # What its host's own clock read at `t_ns`.


@dataclass(slots=True)
class Drop:
    """Records given up since the last such row, and where."""

    t_ns: int
    stage: str
    count: int
    source: str = ""
    requests: int | None = None  # How many of them were finished requests.


@dataclass(slots=True)
class Verdict:
    """Where one request's time went. `own_ms` and `cause_ms` add up to `latency_ms`.

    There are two sets of parallel lists, for SQL to ARRAY JOIN: the causes, largest first, and their culprits.
    `records.verdicts` turns them into nested charges and back.
    """

    id: str
    end_ns: int
    version: int
    latency_ms: float
    own_ms: float
    causes: list[str] = field(default_factory=list)
    cause_ms: list[float] = field(default_factory=list)
    cause_ttft_ms: list[float] = field(default_factory=list)  # Its part of the TTFT.
    cause_gap_ms: list[float] = field(default_factory=list)  # Its part of the longest gap.
    # These lists may end early, where the causes that are left have nothing to say.
    cause_basis: list[str] = field(default_factory=list)
    cause_subject: list[str] = field(default_factory=list)  # What it waited for, such as an adapter.
    cause_only_ttft: list[bool] = field(default_factory=list)  # It delays the first token and not the last.
    behind: list[str] = field(default_factory=list)  # The cause that led to this one.
    behind_ms: list[float] = field(default_factory=list)
    behind_basis: list[str] = field(default_factory=list)
    culprit_cause: list[str] = field(default_factory=list)
    culprit_is_behind: list[bool] = field(default_factory=list)  # It is to blame for what led to that cause.
    culprit_kind: list[str] = field(default_factory=list)  # `request`, `process`, `rank`, `gpu` or `replica`.
    culprit_name: list[str] = field(default_factory=list)
    culprit_tenant: list[str] = field(default_factory=list)
    culprit_prompt_tokens: list[int | None] = field(default_factory=list)
    culprit_rank: list[int | None] = field(default_factory=list)
    culprit_gpu: list[str] = field(default_factory=list)
    culprit_ms: list[float] = field(default_factory=list)
    from_steps: bool = True  # False: its own work is estimated from other requests' times.
    ttft_ms: float | None = None
    max_gap_ms: float | None = None
    outcome: Outcome = "completed"
    replica: str = ""
    model: str = ""
    route: str = ""
    tenant: str = ""
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    request_bytes: int | None = None
    concurrency: float | None = None  # Requests in the engine, on average, while it was there.
    gpu_memory_bytes: int | None = None
    failed_causes: list[str] = field(default_factory=list)  # Their code raised, so their time is unexplained.
    engine: str = ""  # As far as its own row or its replica's rows tell.
    leg: Leg = ""  # It is of this leg alone.
    # Of a call with legs: the part of its time, of its own work and of each cause that lay on its prefill leg.
    prefill_replica: str = ""
    prefill_ms: float | None = None
    prefill_own_ms: float | None = None
    cause_prefill_ms: list[float] = field(default_factory=list)
    culprit_in_prefill: list[bool] = field(default_factory=list)


@dataclass(slots=True)
class Records:
    """Any set of rows: a batch on its way to the store, a recording, a time range."""

    requests: list[Request] = field(default_factory=list)
    verdicts: list[Verdict] = field(default_factory=list)
    running: list[Request] = field(default_factory=list)
    legs: list[Request] = field(default_factory=list)  # Prefill legs. They are evidence, and no figure counts them.
    traces: list[Trace] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    ranks: list[RankStep] = field(default_factory=list)
    pauses: list[Pause] = field(default_factory=list)
    waits: list[Wait] = field(default_factory=list)
    host: list[HostSample] = field(default_factory=list)
    gauges: list[Gauge] = field(default_factory=list)
    flows: list[Flow] = field(default_factory=list)
    gpus: list[GpuSample] = field(default_factory=list)
    gpu_events: list[GpuEvent] = field(default_factory=list)
    processes: list[Process] = field(default_factory=list)
    agents: list[AgentStatus] = field(default_factory=list)
    drops: list[Drop] = field(default_factory=list)

    def tables(self) -> Iterator[tuple[str, list[Any]]]:
        return ((name, getattr(self, name)) for name in TABLES)

    def __len__(self) -> int:
        return sum(len(rows) for _, rows in self.tables())


class Table(NamedTuple):
    row: Any  # Its dataclass.
    time: str  # The field that places a row in a time range.
    key: tuple[str, ...]  # With the time, what makes two rows the same row.

    def identity(self, row: Any) -> tuple[Any, ...]:
        return self.comparable(getattr(row, name) for name in (self.time, *self.key))

    @staticmethod
    def comparable(values: Iterable[Any]) -> tuple[Any, ...]:
        return tuple(0 if value is None else value for value in values)


TABLES = {
    "requests": Table(Request, "end_ns", ("id",)),
    "verdicts": Table(Verdict, "end_ns", ("id",)),
    "running": Table(Request, "end_ns", ("id",)),
    "legs": Table(Request, "end_ns", ("id",)),
    "traces": Table(Trace, "end_ns", ("id",)),
    "steps": Table(Step, "start_ns", ("step",)),
    "ranks": Table(RankStep, "start_ns", ("step", "rank")),
    "pauses": Table(Pause, "start_ns", ("process", "kind")),
    "waits": Table(Wait, "start_ns", ("sequence", "kind")),
    "host": Table(HostSample, "t_ns", ("replica", "process", "pid")),
    "gauges": Table(Gauge, "t_ns", ("replica",)),
    "flows": Table(Flow, "end_ns", ("id",)),
    "gpus": Table(GpuSample, "t_ns", ("uuid",)),
    "gpu_events": Table(GpuEvent, "t_ns", ("uuid", "kind")),
    "processes": Table(Process, "t_ns", ("replica", "process", "pid")),
    "agents": Table(AgentStatus, "t_ns", ("agent", "host")),
    "drops": Table(Drop, "t_ns", ("stage", "source")),
}
OF_PROCESSES = ("ranks", "pauses", "waits", "host")  # Of one replica, each on the clock of its own host.
# The first to go when space is short. Without it a request still counts in every percentile.
DETAIL = ("running", "traces", "steps", *OF_PROCESSES, "gauges", "gpus")
