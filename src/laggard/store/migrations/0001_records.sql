-- Rows expire by `stored`, so that an old recording can be imported.
-- The deduplication window makes a resent batch count once. A rollup needs its own, or the resend doubles it.

CREATE TABLE IF NOT EXISTS requests (
    id String CODEC(ZSTD(1)),
    start_ns Int64 CODEC(Delta, ZSTD(1)),
    end_ns Int64 CODEC(Delta, ZSTD(1)),
    outcome LowCardinality(String),
    observer LowCardinality(String),
    sources Array(LowCardinality(String)),
    clock LowCardinality(String),
    replica LowCardinality(String),
    model LowCardinality(String),
    route LowCardinality(String),
    tenant LowCardinality(String),
    labels Map(LowCardinality(String), String),
    gpus Array(LowCardinality(String)),
    engine_ids Array(String) CODEC(ZSTD(1)),
    trace_id String CODEC(ZSTD(1)),
    parent_span_id String CODEC(ZSTD(1)),
    span_ids Array(String) CODEC(ZSTD(1)),
    finish_reason LowCardinality(String),
    http_status Nullable(Int64) CODEC(T64, ZSTD(1)),
    request_bytes Nullable(Int64) CODEC(T64, ZSTD(1)),
    prompt_tokens Nullable(Int64) CODEC(T64, ZSTD(1)),
    output_tokens Nullable(Int64) CODEC(T64, ZSTD(1)),
    cached_tokens Nullable(Int64) CODEC(T64, ZSTD(1)),
    max_tokens Nullable(Int64) CODEC(T64, ZSTD(1)),
    preemptions Nullable(Int64) CODEC(T64, ZSTD(1)),
    attempts Nullable(Int64) CODEC(T64, ZSTD(1)),
    failed_upstream LowCardinality(String),
    attempt_ns Nullable(Int64) CODEC(Delta, ZSTD(1)),
    arrival_ns Nullable(Int64) CODEC(Delta, ZSTD(1)),
    submitted_ns Nullable(Int64) CODEC(Delta, ZSTD(1)),
    queued_ns Nullable(Int64) CODEC(Delta, ZSTD(1)),
    first_scheduled_ns Nullable(Int64) CODEC(Delta, ZSTD(1)),
    first_token_ns Nullable(Int64) CODEC(Delta, ZSTD(1)),
    inputs_ready_ns Nullable(Int64) CODEC(Delta, ZSTD(1)),
    outputs_ready_ns Nullable(Int64) CODEC(Delta, ZSTD(1)),
    last_token_ns Nullable(Int64) CODEC(Delta, ZSTD(1)),
    frontend_done_ns Nullable(Int64) CODEC(Delta, ZSTD(1)),
    first_chunk_ns Nullable(Int64) CODEC(Delta, ZSTD(1)),
    max_gap_ns Nullable(Int64) CODEC(T64, ZSTD(1)),
    gap_bins Array(Int64) CODEC(T64, ZSTD(1)),
    gap_counts Array(Int64) CODEC(T64, ZSTD(1)),
    collective_ns Nullable(Int64) CODEC(T64, ZSTD(1)),
    prompt_bucket Int64 CODEC(T64, ZSTD(1)),
    output_bucket Int64 CODEC(T64, ZSTD(1)),
    ttft_ms Nullable(Float64) CODEC(ZSTD(1)),
    tpot_ms Nullable(Float64) CODEC(ZSTD(1)),
    max_gap_ms Nullable(Float64) CODEC(ZSTD(1)),
    e2e_ms Nullable(Float64) CODEC(ZSTD(1)),
    retry_ms Nullable(Float64) CODEC(ZSTD(1)),
    frontend_ms Nullable(Float64) CODEC(ZSTD(1)),
    queue_ms Nullable(Float64) CODEC(ZSTD(1)),
    prefill_ms Nullable(Float64) CODEC(ZSTD(1)),
    decode_ms Nullable(Float64) CODEC(ZSTD(1)),
    preprocess_ms Nullable(Float64) CODEC(ZSTD(1)),
    inference_ms Nullable(Float64) CODEC(ZSTD(1)),
    postprocess_ms Nullable(Float64) CODEC(ZSTD(1)),
    network_ms Nullable(Float64) CODEC(ZSTD(1)),
    collective_ms Nullable(Float64) CODEC(ZSTD(1)),
    stored DateTime DEFAULT now() CODEC(Delta, ZSTD(1))
) ENGINE = MergeTree PARTITION BY toDate(stored) ORDER BY end_ns TTL stored + INTERVAL 14 DAY
SETTINGS non_replicated_deduplication_window = 10000, fsync_after_insert = 1, fsync_part_directory = 1,
    ttl_only_drop_parts = 1;

CREATE TABLE IF NOT EXISTS running AS requests
ENGINE = MergeTree PARTITION BY toDate(stored) ORDER BY end_ns TTL stored + INTERVAL 3 DAY
SETTINGS non_replicated_deduplication_window = 10000, fsync_after_insert = 1, fsync_part_directory = 1,
    ttl_only_drop_parts = 1;

CREATE TABLE IF NOT EXISTS traces (
    id String CODEC(ZSTD(1)),
    end_ns Int64 CODEC(Delta, ZSTD(1)),
    replica LowCardinality(String),
    reason LowCardinality(String),
    streamed Bool CODEC(ZSTD(1)),
    chunk_ns Array(Int64) CODEC(Delta, ZSTD(1)),
    chunk_tokens Array(Int64) CODEC(T64, ZSTD(1)),
    stored DateTime DEFAULT now() CODEC(Delta, ZSTD(1))
) ENGINE = MergeTree PARTITION BY toDate(stored) ORDER BY end_ns TTL stored + INTERVAL 14 DAY
SETTINGS non_replicated_deduplication_window = 10000, fsync_after_insert = 1, fsync_part_directory = 1,
    ttl_only_drop_parts = 1;

CREATE TABLE IF NOT EXISTS steps (
    step Int64 CODEC(Delta, ZSTD(1)),
    start_ns Int64 CODEC(Delta, ZSTD(1)),
    end_ns Int64 CODEC(Delta, ZSTD(1)),
    replica LowCardinality(String),
    scheduler LowCardinality(String),
    scheduled_ns Nullable(Int64) CODEC(Delta, ZSTD(1)),
    executed_ns Nullable(Int64) CODEC(Delta, ZSTD(1)),
    `full` Bool CODEC(ZSTD(1)),
    join_ids Array(String) CODEC(ZSTD(1)),
    join_prefill Array(Int64) CODEC(T64, ZSTD(1)),
    join_decode Array(Int64) CODEC(T64, ZSTD(1)),
    join_context Array(Nullable(Int64)) CODEC(T64, ZSTD(1)),
    leaves Array(String) CODEC(ZSTD(1)),
    silent Array(String) CODEC(ZSTD(1)),
    preempted Array(String) CODEC(ZSTD(1)),
    running Nullable(Int64) CODEC(T64, ZSTD(1)),
    waiting Nullable(Int64) CODEC(T64, ZSTD(1)),
    kv_usage Nullable(Float64) CODEC(ZSTD(1)),
    stored DateTime DEFAULT now() CODEC(Delta, ZSTD(1))
) ENGINE = MergeTree PARTITION BY toDate(stored) ORDER BY start_ns TTL stored + INTERVAL 3 DAY
SETTINGS non_replicated_deduplication_window = 10000, fsync_after_insert = 1, fsync_part_directory = 1,
    ttl_only_drop_parts = 1;

CREATE TABLE IF NOT EXISTS ranks (
    step Int64 CODEC(Delta, ZSTD(1)),
    rank Int64 CODEC(T64, ZSTD(1)),
    start_ns Int64 CODEC(Delta, ZSTD(1)),
    end_ns Int64 CODEC(Delta, ZSTD(1)),
    replica LowCardinality(String),
    scheduler LowCardinality(String),
    gpu LowCardinality(String),
    step_ns Nullable(Int64) CODEC(T64, ZSTD(1)),
    collective_ns Nullable(Int64) CODEC(T64, ZSTD(1)),
    collectives Nullable(Int64) CODEC(T64, ZSTD(1)),
    cpu_ns Nullable(Int64) CODEC(T64, ZSTD(1)),
    stored DateTime DEFAULT now() CODEC(Delta, ZSTD(1))
) ENGINE = MergeTree PARTITION BY toDate(stored) ORDER BY start_ns TTL stored + INTERVAL 3 DAY
SETTINGS non_replicated_deduplication_window = 10000, fsync_after_insert = 1, fsync_part_directory = 1,
    ttl_only_drop_parts = 1;

CREATE TABLE IF NOT EXISTS pauses (
    process LowCardinality(String),
    kind LowCardinality(String),
    start_ns Int64 CODEC(Delta, ZSTD(1)),
    end_ns Int64 CODEC(Delta, ZSTD(1)),
    replica LowCardinality(String),
    generation Nullable(Int64) CODEC(T64, ZSTD(1)),
    collected Nullable(Int64) CODEC(T64, ZSTD(1)),
    stored DateTime DEFAULT now() CODEC(Delta, ZSTD(1))
) ENGINE = MergeTree PARTITION BY toDate(stored) ORDER BY start_ns TTL stored + INTERVAL 3 DAY
SETTINGS non_replicated_deduplication_window = 10000, fsync_after_insert = 1, fsync_part_directory = 1,
    ttl_only_drop_parts = 1;

CREATE TABLE IF NOT EXISTS host (
    t_ns Int64 CODEC(Delta, ZSTD(1)),
    process LowCardinality(String),
    replica LowCardinality(String),
    pid Nullable(Int64) CODEC(T64, ZSTD(1)),
    state LowCardinality(String),
    cpu_ns Nullable(Int64) CODEC(Delta, ZSTD(1)),
    runqueue_wait_ns Nullable(Int64) CODEC(Delta, ZSTD(1)),
    process_cpu_ns Nullable(Int64) CODEC(Delta, ZSTD(1)),
    major_faults Nullable(Int64) CODEC(T64, ZSTD(1)),
    rss_bytes Nullable(Int64) CODEC(T64, ZSTD(1)),
    throttled_ns Nullable(Int64) CODEC(Delta, ZSTD(1)),
    throttled_periods Nullable(Int64) CODEC(T64, ZSTD(1)),
    stored DateTime DEFAULT now() CODEC(Delta, ZSTD(1))
) ENGINE = MergeTree PARTITION BY toDate(stored) ORDER BY (replica, process, t_ns) TTL stored + INTERVAL 3 DAY
SETTINGS non_replicated_deduplication_window = 10000, fsync_after_insert = 1, fsync_part_directory = 1,
    ttl_only_drop_parts = 1;

CREATE TABLE IF NOT EXISTS gpus (
    t_ns Int64 CODEC(Delta, ZSTD(1)),
    uuid LowCardinality(String),
    host LowCardinality(String),
    name LowCardinality(String),
    `index` Nullable(Int64) CODEC(T64, ZSTD(1)),
    sm_clock_mhz Nullable(Int64) CODEC(T64, ZSTD(1)),
    max_sm_clock_mhz Nullable(Int64) CODEC(T64, ZSTD(1)),
    memory_clock_mhz Nullable(Int64) CODEC(T64, ZSTD(1)),
    temperature_c Nullable(Int64) CODEC(T64, ZSTD(1)),
    memory_temperature_c Nullable(Int64) CODEC(T64, ZSTD(1)),
    power_w Nullable(Float64) CODEC(ZSTD(1)),
    power_limit_w Nullable(Float64) CODEC(ZSTD(1)),
    utilization_percent Nullable(Int64) CODEC(T64, ZSTD(1)),
    memory_utilization_percent Nullable(Int64) CODEC(T64, ZSTD(1)),
    memory_used_bytes Nullable(Int64) CODEC(T64, ZSTD(1)),
    memory_total_bytes Nullable(Int64) CODEC(T64, ZSTD(1)),
    throttle_mask Nullable(Int64) CODEC(T64, ZSTD(1)),
    power_cap_ns_total Nullable(Int64) CODEC(Delta, ZSTD(1)),
    sync_boost_ns_total Nullable(Int64) CODEC(Delta, ZSTD(1)),
    sw_thermal_ns_total Nullable(Int64) CODEC(Delta, ZSTD(1)),
    hw_thermal_ns_total Nullable(Int64) CODEC(Delta, ZSTD(1)),
    power_brake_ns_total Nullable(Int64) CODEC(Delta, ZSTD(1)),
    ecc_corrected_total Nullable(Int64) CODEC(Delta, ZSTD(1)),
    ecc_uncorrected_total Nullable(Int64) CODEC(Delta, ZSTD(1)),
    pcie_tx_bytes_per_s Nullable(Float64) CODEC(ZSTD(1)),
    pcie_rx_bytes_per_s Nullable(Float64) CODEC(ZSTD(1)),
    nvlink_tx_bytes_per_s Nullable(Float64) CODEC(ZSTD(1)),
    nvlink_rx_bytes_per_s Nullable(Float64) CODEC(ZSTD(1)),
    process_count Nullable(Int64) CODEC(T64, ZSTD(1)),
    pids Array(Int64) CODEC(T64, ZSTD(1)),
    pid_memory_bytes Array(Nullable(Int64)) CODEC(T64, ZSTD(1)),
    mig_uuids Array(LowCardinality(String)),
    mig_memory_used_bytes Array(Nullable(Int64)) CODEC(T64, ZSTD(1)),
    stored DateTime DEFAULT now() CODEC(Delta, ZSTD(1))
) ENGINE = MergeTree PARTITION BY toDate(stored) ORDER BY (uuid, t_ns) TTL stored + INTERVAL 3 DAY
SETTINGS non_replicated_deduplication_window = 10000, fsync_after_insert = 1, fsync_part_directory = 1,
    ttl_only_drop_parts = 1;

CREATE TABLE IF NOT EXISTS gpu_events (
    t_ns Int64 CODEC(Delta, ZSTD(1)),
    uuid LowCardinality(String),
    kind LowCardinality(String),
    host LowCardinality(String),
    code Nullable(Int64) CODEC(T64, ZSTD(1)),
    stored DateTime DEFAULT now() CODEC(Delta, ZSTD(1))
) ENGINE = MergeTree PARTITION BY toDate(stored) ORDER BY t_ns TTL stored + INTERVAL 400 DAY
SETTINGS non_replicated_deduplication_window = 10000, fsync_after_insert = 1, fsync_part_directory = 1,
    ttl_only_drop_parts = 1;

CREATE TABLE IF NOT EXISTS processes (
    t_ns Int64 CODEC(Delta, ZSTD(1)),
    process LowCardinality(String),
    replica LowCardinality(String),
    host LowCardinality(String),
    pid Nullable(Int64) CODEC(T64, ZSTD(1)),
    started_ns Nullable(Int64) CODEC(Delta, ZSTD(1)),
    rank Nullable(Int64) CODEC(T64, ZSTD(1)),
    gpu LowCardinality(String),
    engine LowCardinality(String),
    version LowCardinality(String),
    model LowCardinality(String),
    device LowCardinality(String),
    settings Map(LowCardinality(String), String),
    not_visible Array(LowCardinality(String)),
    recording LowCardinality(String),
    stored DateTime DEFAULT now() CODEC(Delta, ZSTD(1))
) ENGINE = MergeTree PARTITION BY toDate(stored) ORDER BY t_ns TTL stored + INTERVAL 14 DAY
SETTINGS non_replicated_deduplication_window = 10000, fsync_after_insert = 1, fsync_part_directory = 1,
    ttl_only_drop_parts = 1;

CREATE TABLE IF NOT EXISTS agents (
    t_ns Int64 CODEC(Delta, ZSTD(1)),
    agent LowCardinality(String),
    recording_on Bool CODEC(ZSTD(1)),
    running Int64 CODEC(T64, ZSTD(1)),
    spool_bytes Int64 CODEC(T64, ZSTD(1)),
    not_visible Array(LowCardinality(String)),
    stored DateTime DEFAULT now() CODEC(Delta, ZSTD(1))
) ENGINE = MergeTree PARTITION BY toDate(stored) ORDER BY t_ns TTL stored + INTERVAL 14 DAY
SETTINGS non_replicated_deduplication_window = 10000, fsync_after_insert = 1, fsync_part_directory = 1,
    ttl_only_drop_parts = 1;

CREATE TABLE IF NOT EXISTS drops (
    t_ns Int64 CODEC(Delta, ZSTD(1)),
    stage LowCardinality(String),
    `count` Int64 CODEC(T64, ZSTD(1)),
    source LowCardinality(String),
    stored DateTime DEFAULT now() CODEC(Delta, ZSTD(1))
) ENGINE = MergeTree PARTITION BY toDate(stored) ORDER BY t_ns TTL stored + INTERVAL 400 DAY
SETTINGS non_replicated_deduplication_window = 10000, fsync_after_insert = 1, fsync_part_directory = 1,
    ttl_only_drop_parts = 1;

-- One DDSketch for each metric, shape and period. `bins` is (bin, count) as in `records/sketch.py`.
CREATE TABLE IF NOT EXISTS rollup_minute (
    period DateTime('UTC') CODEC(Delta, ZSTD(1)),
    model LowCardinality(String),
    replica LowCardinality(String),
    route LowCardinality(String),
    outcome LowCardinality(String),
    observer LowCardinality(String),
    prompt_bucket Int64 CODEC(T64, ZSTD(1)),
    output_bucket Int64 CODEC(T64, ZSTD(1)),
    metric LowCardinality(String),
    bins SimpleAggregateFunction(sumMap, Tuple(Array(Int64), Array(Int64))) CODEC(ZSTD(1)),
    samples SimpleAggregateFunction(sum, Int64) CODEC(ZSTD(1)),
    max_ms SimpleAggregateFunction(max, Float64) CODEC(ZSTD(1)),
    stored SimpleAggregateFunction(max, DateTime) CODEC(Delta, ZSTD(1))
) ENGINE = AggregatingMergeTree PARTITION BY toYYYYMM(period)
ORDER BY (period, model, replica, route, outcome, observer, prompt_bucket, output_bucket, metric)
TTL stored + INTERVAL 35 DAY
SETTINGS non_replicated_deduplication_window = 10000, fsync_after_insert = 1, fsync_part_directory = 1,
    ttl_only_drop_parts = 1;

CREATE TABLE IF NOT EXISTS rollup_hour AS rollup_minute
ENGINE = AggregatingMergeTree PARTITION BY toYYYYMM(period)
ORDER BY (period, model, replica, route, outcome, observer, prompt_bucket, output_bucket, metric)
TTL stored + INTERVAL 400 DAY
SETTINGS non_replicated_deduplication_window = 10000, fsync_after_insert = 1, fsync_part_directory = 1,
    ttl_only_drop_parts = 1;

CREATE MATERIALIZED VIEW IF NOT EXISTS to_rollup_minute TO rollup_minute AS
SELECT
    toStartOfMinute(toDateTime(intDiv(end_ns, 1000000000), 'UTC')) AS period,
    model, replica, route, outcome, observer, prompt_bucket, output_bucket, metric,
    sumMap(
        if(metric = 'itl', gap_bins, [toInt64(ceil(log(greatest(assumeNotNull(ms) * 1e6, 1)) / log(1.018)))]),
        if(metric = 'itl', gap_counts, [toInt64(1)])
    ) AS bins,
    sum(if(metric = 'itl', arraySum(gap_counts), 1)) AS samples,
    max(assumeNotNull(ms)) AS max_ms,
    now() AS stored
FROM requests
ARRAY JOIN
    ['itl', 'ttft', 'tpot', 'max_gap', 'e2e', 'retry', 'frontend', 'queue', 'prefill', 'decode',
        'preprocess', 'inference', 'postprocess', 'network', 'collective'] AS metric,
    [if(empty(gap_bins), NULL, max_gap_ms), ttft_ms, tpot_ms, max_gap_ms, e2e_ms,
        retry_ms, frontend_ms, queue_ms, prefill_ms, decode_ms,
        preprocess_ms, inference_ms, postprocess_ms, network_ms, collective_ms] AS ms
WHERE ms IS NOT NULL
GROUP BY period, model, replica, route, outcome, observer, prompt_bucket, output_bucket, metric;

CREATE MATERIALIZED VIEW IF NOT EXISTS to_rollup_hour TO rollup_hour AS
SELECT * REPLACE (toStartOfHour(period) AS period) FROM rollup_minute;
