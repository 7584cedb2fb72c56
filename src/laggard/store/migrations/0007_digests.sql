-- `rollup_hour` summed over replicas and routes, by hour and by day. A period is written again whenever it has grown.
CREATE TABLE IF NOT EXISTS digests (
    period DateTime('UTC') CODEC(Delta, ZSTD(1)),
    period_s UInt32 CODEC(ZSTD(1)),
    model LowCardinality(String),
    outcome LowCardinality(String),
    observer LowCardinality(String),
    prompt_bucket Int64 CODEC(T64, ZSTD(1)),
    output_bucket Int64 CODEC(T64, ZSTD(1)),
    metric LowCardinality(String),
    keys Array(Int16) CODEC(Delta, LZ4),
    counts Array(Int64) CODEC(T64, LZ4),
    samples Int64 CODEC(ZSTD(1)),
    max_ms Float64 CODEC(ZSTD(1)),
    first_s Int64 CODEC(ZSTD(1)),
    below_s Int64 CODEC(ZSTD(1)),
    stored DateTime CODEC(Delta, ZSTD(1))
) ENGINE = ReplacingMergeTree PARTITION BY toYYYYMM(period)
ORDER BY (period_s, metric, period, model, outcome, observer, prompt_bucket, output_bucket)
TTL stored + INTERVAL 400 DAY
SETTINGS index_granularity = 256, min_age_to_force_merge_seconds = 2, fsync_after_insert = 1, fsync_part_directory = 1,
    ttl_only_drop_parts = 1;

-- Rows lie in the order of their ends, so their other times do not rise steadily, and differences are no smaller.
ALTER TABLE requests
    MODIFY COLUMN start_ns CODEC(T64, ZSTD(1)),
    MODIFY COLUMN arrival_ns CODEC(T64, ZSTD(1)),
    MODIFY COLUMN submitted_ns CODEC(T64, ZSTD(1)),
    MODIFY COLUMN queued_ns CODEC(T64, ZSTD(1)),
    MODIFY COLUMN first_scheduled_ns CODEC(T64, ZSTD(1)),
    MODIFY COLUMN first_token_ns CODEC(T64, ZSTD(1)),
    MODIFY COLUMN first_chunk_ns CODEC(T64, ZSTD(1)),
    MODIFY COLUMN max_gap_end_ns CODEC(T64, ZSTD(1)),
    MODIFY COLUMN last_token_ns CODEC(T64, ZSTD(1)),
    MODIFY COLUMN frontend_done_ns CODEC(T64, ZSTD(1)),
    MODIFY COLUMN labels CODEC(ZSTD(3)),
    MODIFY COLUMN gap_bins CODEC(Delta, ZSTD(3));
