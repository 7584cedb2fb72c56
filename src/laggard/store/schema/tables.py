"""Every table of the store.

Rows are written to `NAME_rows`, which keeps one row for each key, so writing the same row twice changes nothing.
Everybody reads the view `NAME`, which hides the copies that have not been merged away yet. A row that the collector
derives is changed by writing it again with a higher `revision`, and withdrawn by writing it with `deleted`.

Rows expire by `stored`, so that an old recording can be imported.

Some columns are stored in a smaller form, and worked out as they are read: see `packing`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from laggard.records.ids import ID_PREFIX
from laggard.records.latency import PER_REQUEST
from laggard.store.schema.packing import (
    LONG_BLOCKS,
    SUFFIX,
    AfterId,
    Decimals,
    EndOf,
    FollowedBy,
    Packing,
    Since,
    Usually,
)

VERSION = 8

NAME = "LowCardinality(String) CODEC(ZSTD(1))"
NAMES = "Array(LowCardinality(String)) CODEC(ZSTD(1))"
TEXT = "String CODEC(ZSTD(1))"
TEXTS = "Array(String) CODEC(ZSTD(1))"
JSON = "String CODEC(ZSTD(3))"
PAIRS = "Map(LowCardinality(String), String) CODEC(ZSTD(3))"
FLAG = "Bool CODEC(ZSTD(1))"
FLAGS = "Array(Bool) CODEC(ZSTD(1))"
INT = "Int64 CODEC(T64, ZSTD(1))"
INTS = "Array(Int64) CODEC(T64, ZSTD(1))"
RISING = "Int64 CODEC(Delta, ZSTD(1))"  # It grows from row to row, so differences compress better.
RISING_INTS = "Array(Int64) CODEC(Delta, ZSTD(3))"
FLOAT = "Float64 CODEC(ZSTD(1))"
FLOATS = "Array(Float64) CODEC(ZSTD(1))"
INT_OR_NULL = "Nullable(Int64) CODEC(T64, ZSTD(1))"
INTS_OR_NULL = "Array(Nullable(Int64)) CODEC(T64, ZSTD(1))"
RISING_OR_NULL = "Nullable(Int64) CODEC(Delta, ZSTD(1))"
FLOAT_OR_NULL = "Nullable(Float64) CODEC(ZSTD(1))"
HASH = "UInt32 CODEC(LZ4)"
PERIOD = "DateTime('UTC') CODEC(Delta, ZSTD(1))"
MOMENT = "DateTime CODEC(Delta, ZSTD(1))"

Columns = Mapping[str, str]  # By type: the names of the columns, with spaces between them.


@dataclass(frozen=True)
class Table:
    name: str
    columns: dict[str, str]  # By name: the type.
    key: tuple[str, ...]  # Rows lie in this order.
    days: int | None  # How long rows are kept by default.
    shard_by: str  # On a cluster. It is a part of the key, so that all revisions of a row meet.
    index: int = 1  # How many columns of the key are in the primary index.
    partition: str = "toDate(stored)"
    engine: str = "ReplacingMergeTree"
    settings: str = ""
    has_view: bool = True
    packed: Mapping[str, Packing] = field(default_factory=dict)  # By the column's name.

    @property
    def stored_columns(self) -> dict[str, str]:
        """Those that take room, with their types."""
        plain = {name: kind for name, kind in self.columns.items() if name not in self.packed and " ALIAS " not in kind}
        return plain | {name + SUFFIX: way.stored_type(self.type_of(name)) for name, way in self.packed.items()}

    def type_of(self, column: str) -> str:
        return self.columns[column].partition(" CODEC")[0]

    @property
    def storage(self) -> str:
        """The table that is written to."""
        return f"{self.name}_rows" if self.has_view else self.name

    @property
    def time(self) -> str:
        """SQL for a row's time: nanoseconds, or a rollup's period in seconds."""
        return next((name for name in self.key if name.endswith("_ns")), "toInt64(period)")

    @property
    def is_revisable(self) -> bool:
        return "revision" in self.columns


def _columns(*parts: Columns) -> dict[str, str]:
    return {name: kind for part in parts for kind, names in part.items() for name in names.split()}


_STORED = {"DateTime DEFAULT now() CODEC(Delta, ZSTD(1))": "stored"}
_REVISABLE = {RISING: "revision", FLAG: "deleted"}  # What a sender brought has revision 0.
# `nth` tells apart the rows of one batch whose keys are otherwise equal, as in a log whose times are whole seconds.
_SENT = {"UInt32 CODEC(ZSTD(1))": "nth", FLAG: "imported"}


def _records(name: str, days: int, key: str, shard_by: str, *columns: Columns, index: int = 1) -> Table:
    """A table for one of the records in `records/rows.py`."""
    every, packed = _columns(*columns, _SENT, _STORED), _PACKED.get(name, {})
    return Table(name, every, (*key.split(), "nth"), days, shard_by, index, packed=packed)


_REQUEST = {
    TEXT: "id trace_id parent_span_id leg_key prefill_id",
    INT: "start_ns prompt_bucket output_bucket",
    RISING: "end_ns",
    NAME: """outcome observer clock replica model route tenant finish_reason failed_upstream adapter engine leg
        ensemble_step prefill_replica""",
    NAMES: "sources gpus sampling",
    PAIRS: "labels",
    TEXTS: "engine_ids span_ids",
    INT_OR_NULL: """http_status request_bytes prompt_tokens output_tokens cached_tokens max_tokens preemptions attempts
        attempt_ns arrival_ns submitted_ns queued_ns first_scheduled_ns first_token_ns inputs_ready_ns outputs_ready_ns
        last_token_ns frontend_done_ns first_chunk_ns max_gap_ns max_gap_end_ns collective_ns client_wait_ns n logprobs
        drafted_tokens accepted_tokens stream_interval first_chunk_tokens max_gap_tokens first_chunk_steps
        max_gap_steps prefill_row_ns prefill_start_ns prefill_submitted_ns prefill_scheduled_ns prefill_token_ns
        prefill_end_ns decode_start_ns""",
    RISING_INTS: "gap_bins",
    INTS: "gap_counts",
    FLOAT_OR_NULL: " ".join(f"{metric}_ms" for metric in PER_REQUEST),
}
_OF_FINISHED_REQUESTS = {
    FLAG: "joined",  # The join wrote it, and not its sender.
    INTS: "parts",  # The ends of the rows in `inbox` that it was joined from.
    f"UInt32 DEFAULT CRC32(replaceRegexpOne(id, '{ID_PREFIX.pattern}', '')) CODEC(LZ4)": "id_hash",
    NAMES: "unlisted",  # The keys whose value came when too many others were in use: see `names`.
    NAME: "moved_from",  # Set where `laggard move` also copied the rollup that counts it.
}
# The name of each cause's first culprit, for a query that goes by cause.
_FIRST_CULPRITS = """Array(String) ALIAS arrayMap(cause -> arrayFirst(
    (name, its, is_behind) -> its = cause AND NOT is_behind, culprit_name, culprit_cause, culprit_is_behind), causes)"""
_VERDICT = {
    TEXT: "id",
    RISING: "end_ns",
    INT: "version",
    FLOAT: "latency_ms own_ms",
    NAMES: "causes cause_basis behind behind_basis culprit_cause culprit_kind culprit_tenant culprit_gpu failed_causes",
    FLOATS: "cause_ms cause_ttft_ms cause_gap_ms behind_ms culprit_ms cause_prefill_ms",
    FLAGS: "cause_only_ttft culprit_is_behind culprit_in_prefill",
    TEXTS: "cause_subject",
    # Neighbours have the same culprits, and the higher level finds those repeats.
    f"Array(String) CODEC(ZSTD(5)) {LONG_BLOCKS}": "culprit_name",
    "Array(Nullable(Int64)) CODEC(ZSTD(5))": "culprit_prompt_tokens",
    INTS_OR_NULL: "culprit_rank",
    _FIRST_CULPRITS: "culprits",
    FLAG: "from_steps",
    FLOAT_OR_NULL: "ttft_ms max_gap_ms concurrency prefill_ms prefill_own_ms",
    NAME: "outcome replica model route tenant engine leg prefill_replica",
    INT_OR_NULL: "prompt_tokens output_tokens request_bytes gpu_memory_bytes",
}
_TRACE = {
    TEXT: "id",
    RISING: "end_ns",
    NAME: "replica reason",
    FLAG: "streamed joined",
    INTS: "chunk_ns chunk_tokens",
}
_STEP = {
    RISING: "step start_ns end_ns",
    NAME: "replica scheduler stopped_by",
    TEXT: "blocked",
    RISING_OR_NULL: "scheduled_ns executed_ns",
    FLAG: "full",
    TEXTS: "join_ids leaves silent preempted",
    INTS: "join_prefill join_decode",
    INTS_OR_NULL: "join_context",
    INT_OR_NULL: "running waiting deferred drafted accepted",
    FLOAT_OR_NULL: "kv_usage",
}
_RANK = {
    RISING: "step start_ns end_ns",
    INT: "rank",
    NAME: "replica scheduler gpu",
    INT_OR_NULL: "step_ns collective_ns collectives cpu_ns sampled_collective_ns",
}
_PAUSE = {NAME: "process kind replica", RISING: "start_ns end_ns"}
_WAIT = {TEXT: "sequence subject", NAME: "kind replica", RISING: "start_ns end_ns"}
_HOST = {
    RISING: "t_ns",
    NAME: "process replica state rival",
    INT_OR_NULL: "pid",
    RISING_OR_NULL: "cpu_ns runqueue_wait_ns process_cpu_ns throttled_ns",
}
_GAUGE = {
    RISING: "t_ns",
    NAME: "replica engine",
    INT_OR_NULL: "running waiting",
    FLOAT_OR_NULL: "kv_usage",
    RISING_OR_NULL: "preemptions_total prefix_hits_total prefix_queries_total",
}
_FLOW = {
    TEXT: "id",
    RISING: "start_ns end_ns",
    NAME: "outcome service route",
    NAMES: "phases",
    FLOATS: "phase_ms",
    "Array(Nullable(Float64)) CODEC(ZSTD(1))": "budget_ms",
    FLOAT_OR_NULL: "total_budget_ms",
    TEXTS: "request_ids",
}
_GPU = {
    RISING: "t_ns",
    NAME: "uuid host name",
    INT_OR_NULL: """index sm_clock_mhz max_sm_clock_mhz memory_clock_mhz temperature_c memory_temperature_c
        utilization_percent memory_utilization_percent memory_used_bytes memory_total_bytes throttle_mask""",
    FLOAT_OR_NULL: "power_w power_limit_w",
    RISING_OR_NULL: """power_cap_ns_total sync_boost_ns_total sw_thermal_ns_total hw_thermal_ns_total
        power_brake_ns_total ecc_corrected_total ecc_uncorrected_total""",
    INTS: "pids",
    NAMES: "mig_uuids",
}
_GPU_EVENT = {RISING: "t_ns", NAME: "uuid kind host", INT_OR_NULL: "code"}
_PROCESS = {
    RISING: "t_ns",
    NAME: "process replica host gpu engine version model device recording ended",
    INT_OR_NULL: "pid rank",
    RISING_OR_NULL: "started_ns",
    FLAG: "paused",
    PAIRS: "settings labels",
    NAMES: "not_visible",
}
_AGENT = {
    RISING: "t_ns",
    NAME: "agent host spool",
    FLAG: "recording_on stopping",
    INT: "running spool_bytes",
    NAMES: "not_visible",
    RISING_OR_NULL: "sent_until_ns proxy_open_ns host_ns",
}
_DROP = {RISING: "t_ns", NAME: "stage source", INT: "count", INT_OR_NULL: "requests"}

# One source's view of a call, and the spans that such views are read from. With them the join can be redone.
_INBOX = {
    RISING: "end_ns",
    INT: "start_ns",
    "UInt64 CODEC(LZ4)": "identity",
    HASH: "id_hash trace_hash leg_hash",
    INT_OR_NULL: "request_bytes",
    FLAG: "has_real_id",
    JSON: "payload",
}
_SPAN = {RISING: "end_ns", TEXT: "trace_id span_id", HASH: "trace_hash", JSON: "payload"}

# What the diagnosis learned from one slot of a replica's time, for the verdicts of later slots.
_LEARNED = {RISING: "slot_ns", NAME: "replica", INT: "version", FLAG: "has_steps", JSON: "payload"}

# One DDSketch for each metric, shape and period. `bins` is (bin, count) as in `records/sketch.py`. A row counts the
# requests that were stored from `since` on, of which the first came at `first_stored`: see `rolling`.
_ROLLUP = {
    PERIOD: "period",
    NAME: "model replica route outcome observer metric moved_from",
    INT: "prompt_bucket output_bucket samples",
    "Tuple(Array(Int64), Array(Int64)) CODEC(ZSTD(1))": "bins",
    FLOAT: "max_ms",
    MOMENT: "since first_stored stored",
}
ROLLUP_KEY = (
    *("period", "metric", "model", "replica", "route", "outcome", "observer", "prompt_bucket", "output_bucket"),
    *("moved_from", "since"),
)
_DIGEST = {
    PERIOD: "period",
    "UInt32 CODEC(ZSTD(1))": "period_s",
    NAME: "model outcome observer metric",
    INT: "prompt_bucket output_bucket samples first_s below_s",
    "Array(Int16) CODEC(Delta, LZ4)": "keys",
    "Array(Int64) CODEC(T64, LZ4)": "counts",
    FLOAT: "max_ms",
    MOMENT: "stored",
}
_SEEN = {
    PERIOD: "period",
    NAME: "key",
    TEXT: "value",
    "SimpleAggregateFunction(min, Int64) CODEC(ZSTD(1))": "first_ns",
    "SimpleAggregateFunction(max, Int64) CODEC(ZSTD(1))": "last_ns",
    "SimpleAggregateFunction(max, DateTime) CODEC(Delta, ZSTD(1))": "stored",
}
_BY_MONTH = "toYYYYMM(period)"


def _rollup(name: str, days: int) -> Table:
    """By metric first, since most questions read one or two of them over a long time."""
    key, columns = tuple(dict.fromkeys(("metric", *ROLLUP_KEY))), _columns(_ROLLUP, _REVISABLE)
    return Table(name, columns, key, days, "replica", 2, _BY_MONTH, settings="index_granularity = 1024")


def _packed_request(codec: str) -> dict[str, Packing]:
    """`codec` is for its marks."""
    bases = {
        **dict.fromkeys(("arrival_ns", "submitted_ns", "first_scheduled_ns", "first_chunk_ns"), "start_ns"),
        "queued_ns": "first_scheduled_ns start_ns",
        "first_token_ns": "first_chunk_ns start_ns",
        **dict.fromkeys(("last_token_ns", "frontend_done_ns"), "end_ns"),
    }
    last_token, done = "last_token_ns end_ns", "frontend_done_ns end_ns"
    return {
        "engine_ids": AfterId(),
        **{mark: Since(base, codec) for mark, base in bases.items()},
        "e2e_ms": Usually(("end_ns",), ("start_ns",)),
        "ttft_ms": Usually(("first_chunk_ns first_token_ns",), ("start_ns",)),
        "tpot_ms": Usually(("end_ns",), ("first_chunk_ns",), per_gap=True),
        "frontend_ms": Usually(("submitted_ns", done), ("start_ns", last_token)),
        "queue_ms": Usually(("first_scheduled_ns end_ns",), ("submitted_ns",)),
        "prefill_ms": Usually(("first_token_ns",), ("first_scheduled_ns",)),
        "decode_ms": Usually((last_token,), ("first_token_ns",)),
        "network_ms": Usually(("end_ns",), ("frontend_done_ns",)),
        "max_gap_ms": Usually(("max_gap_ns",)),
        "collective_ms": Usually(("collective_ns",)),
    }


_PACKED_VERDICT: dict[str, Packing] = {
    **dict.fromkeys(("latency_ms", "ttft_ms", "max_gap_ms"), Decimals(6)),
    "own_ms": Decimals(3),
    "concurrency": Decimals(1),
    **dict.fromkeys(("cause_ms", "cause_ttft_ms", "cause_gap_ms", "culprit_ms"), Decimals(3, in_list=True)),
}
_PACKED: dict[str, dict[str, Packing]] = {
    **dict.fromkeys(("requests", "legs"), _packed_request("T64, ZSTD(1)")),
    "running": _packed_request("ZSTD(1)"),  # Each heartbeat repeats most of the last, which T64 would hide.
    **dict.fromkeys(("verdicts", "leg_verdicts", "verdict_sample"), _PACKED_VERDICT),
    "steps": {
        **dict.fromkeys(("end_ns", "scheduled_ns"), Since("start_ns")),
        "executed_ns": Since("end_ns"),
        "join_ids": FollowedBy("leaves"),
        "leaves": EndOf("join_ids"),
    },
    "ranks": {"end_ns": Since("start_ns")},
}

_TABLES = (
    _records("requests", 14, "end_ns id replica joined", "replica", _REQUEST, _OF_FINISHED_REQUESTS, _REVISABLE),
    _records("verdicts", 14, "end_ns id replica", "replica", _VERDICT, _REVISABLE),
    _records("running", 3, "end_ns replica start_ns id", "replica", _REQUEST, {RISING: "start_ns"}),
    _records("legs", 3, "end_ns id replica", "replica", _REQUEST, _REVISABLE),
    _records("leg_verdicts", 3, "end_ns id replica", "replica", _VERDICT, _REVISABLE),
    _records("traces", 14, "end_ns id replica joined", "replica", _TRACE, _REVISABLE),
    _records("steps", 3, "start_ns replica scheduler step", "replica", _STEP),
    _records("ranks", 3, "start_ns replica scheduler step rank", "replica", _RANK),
    _records("pauses", 3, "start_ns replica process kind end_ns", "replica", _PAUSE),
    _records("waits", 3, "start_ns replica sequence kind", "replica", _WAIT),
    _records("host", 3, "replica process t_ns pid", "replica", _HOST, index=3),
    _records("gauges", 3, "t_ns replica", "replica", _GAUGE),
    _records("flows", 14, "end_ns id", "id", _FLOW, _REVISABLE),
    _records("gpus", 3, "uuid t_ns host", "uuid", _GPU, index=2),
    _records("gpu_events", 400, "t_ns uuid kind code", "uuid", _GPU_EVENT),
    _records("processes", 14, "t_ns replica process pid host", "replica", _PROCESS),
    _records("agents", 14, "t_ns agent host spool", "agent", _AGENT),
    _records("drops", 400, "t_ns stage source count", "t_ns", _DROP),
    # One verdict in 16, so that a long range is read quickly. Those with `depth >= n` are an even sample of 1 in 2^n.
    _records(
        "verdict_sample", 14, "depth end_ns id replica", "replica", _VERDICT, _REVISABLE, {"UInt8": "depth"}, index=2
    ),
    Table("inbox", _columns(_INBOX, _REVISABLE, _STORED), ("end_ns", "identity"), 3, "identity"),
    Table("spans", _columns(_SPAN, _STORED), ("end_ns", "trace_id", "span_id"), 3, "trace_id"),
    Table("learned", _columns(_LEARNED, _REVISABLE, _STORED), ("replica", "slot_ns"), 3, "replica", index=2),
    _rollup("rollup_minute", 35),
    _rollup("rollup_hour", 400),
    # How far the evaluating collector has got with each of its duties.
    Table("notes", _columns({NAME: "name", TEXT: "value"}, _REVISABLE, _STORED), ("name",), None, "name", partition=""),
    # `rollup_hour` summed over replicas and routes, by hour and by day.
    Table(
        "digests",
        _columns(_DIGEST),
        ("period_s", "metric", "period", "model", "outcome", "observer", "prompt_bucket", "output_bucket"),
        400,
        "period",
        index=8,
        partition=_BY_MONTH,
        settings="index_granularity = 256, min_age_to_force_merge_seconds = 2",
        has_view=False,
    ),
    # When each source, and each value to filter by, was on a request.
    Table(
        "seen",
        _columns(_SEEN),
        ("key", "period", "value"),
        14,
        "value",
        index=3,
        partition=_BY_MONTH,
        engine="AggregatingMergeTree",
        has_view=False,
    ),
)
SCHEMA = {table.name: table for table in _TABLES}
BY_STORAGE = {table.storage: table for table in _TABLES}

MIGRATIONS = Table(
    "migrations",
    {"number": "Int64", "applied": "DateTime DEFAULT now()"},
    ("number",),
    None,
    "number",
    partition="",
    engine="MergeTree",
    has_view=False,
)


@dataclass(frozen=True)
class Feed:
    """A materialized view. Its target is the same after a row has reached it twice."""

    source: str
    target: str
    query: str  # With {source}.

    @property
    def name(self) -> str:
        return f"{self.target}_feed"


FEEDS = (
    Feed(
        "verdicts",
        "verdict_sample",
        "SELECT *, toUInt8(-log2((cityHash64(id, end_ns) % 65536 + 1) / 65536)) AS depth FROM {source} "
        "WHERE depth >= 4",
    ),
    Feed(
        "requests",
        "seen",
        """SELECT toStartOfHour(toDateTime(intDiv(end_ns, 1000000000), 'UTC')) AS period, key, value,
            min(end_ns) AS first_ns, max(end_ns) AS last_ns, max(stored) AS stored
        FROM {source}
        ARRAY JOIN
            arrayConcat(['model', 'replica', 'route', 'tenant', 'shape'], arrayMap(each -> 'source', sources),
                arrayMap(name -> concat('label.', name), mapKeys(labels))) AS key,
            arrayConcat([model, replica, route, tenant, concat(prompt_bucket, ' ', output_bucket)], sources,
                mapValues(labels)) AS value
        WHERE value != '' AND NOT has(unlisted, key) AND NOT deleted
        GROUP BY period, key, value""",
    ),
)
