ALTER TABLE requests ADD COLUMN IF NOT EXISTS max_gap_end_ns Nullable(Int64) CODEC(Delta, ZSTD(1)) AFTER max_gap_ns;
ALTER TABLE running ADD COLUMN IF NOT EXISTS max_gap_end_ns Nullable(Int64) CODEC(Delta, ZSTD(1)) AFTER max_gap_ns;
ALTER TABLE host ADD COLUMN IF NOT EXISTS rival LowCardinality(String) AFTER throttled_periods;
ALTER TABLE ranks ADD COLUMN IF NOT EXISTS sampled_collective_ns Nullable(Int64) CODEC(T64, ZSTD(1)) AFTER cpu_ns;

-- Finds the newly stored requests, which await a verdict.
ALTER TABLE requests ADD INDEX IF NOT EXISTS by_stored stored TYPE minmax GRANULARITY 1;

CREATE TABLE IF NOT EXISTS verdicts (
    id String CODEC(ZSTD(1)),
    end_ns Int64 CODEC(Delta, ZSTD(1)),
    version Int64 CODEC(T64, ZSTD(1)),
    latency_ms Float64 CODEC(ZSTD(1)),
    own_ms Float64 CODEC(ZSTD(1)),
    causes Array(LowCardinality(String)),
    cause_ms Array(Float64) CODEC(ZSTD(1)),
    cause_ttft_ms Array(Float64) CODEC(ZSTD(1)),
    cause_gap_ms Array(Float64) CODEC(ZSTD(1)),
    culprits Array(String) CODEC(ZSTD(1)),
    detail String CODEC(ZSTD(3)),
    from_steps Bool CODEC(ZSTD(1)),
    ttft_ms Nullable(Float64) CODEC(ZSTD(1)),
    max_gap_ms Nullable(Float64) CODEC(ZSTD(1)),
    outcome LowCardinality(String),
    replica LowCardinality(String),
    model LowCardinality(String),
    route LowCardinality(String),
    tenant LowCardinality(String),
    prompt_tokens Nullable(Int64) CODEC(T64, ZSTD(1)),
    output_tokens Nullable(Int64) CODEC(T64, ZSTD(1)),
    request_bytes Nullable(Int64) CODEC(T64, ZSTD(1)),
    concurrency Nullable(Float64) CODEC(ZSTD(1)),
    gpu_memory_bytes Nullable(Int64) CODEC(T64, ZSTD(1)),
    stored DateTime DEFAULT now() CODEC(Delta, ZSTD(1))
) ENGINE = MergeTree PARTITION BY toDate(stored) ORDER BY end_ns TTL stored + INTERVAL 14 DAY
SETTINGS non_replicated_deduplication_window = 10000, fsync_after_insert = 1, fsync_part_directory = 1,
    ttl_only_drop_parts = 1;
