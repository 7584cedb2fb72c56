CREATE TABLE IF NOT EXISTS gauges (
    t_ns Int64 CODEC(Delta, ZSTD(1)),
    replica LowCardinality(String),
    running Nullable(Int64) CODEC(T64, ZSTD(1)),
    waiting Nullable(Int64) CODEC(T64, ZSTD(1)),
    kv_usage Nullable(Float64) CODEC(ZSTD(1)),
    preemptions_total Nullable(Int64) CODEC(Delta, ZSTD(1)),
    prefix_hits_total Nullable(Int64) CODEC(Delta, ZSTD(1)),
    prefix_queries_total Nullable(Int64) CODEC(Delta, ZSTD(1)),
    prefix_hit_rate Nullable(Float64) CODEC(ZSTD(1)),
    stored DateTime DEFAULT now() CODEC(Delta, ZSTD(1))
) ENGINE = MergeTree PARTITION BY toDate(stored) ORDER BY t_ns TTL stored + INTERVAL 3 DAY
SETTINGS non_replicated_deduplication_window = 10000, fsync_after_insert = 1, fsync_part_directory = 1,
    ttl_only_drop_parts = 1;

CREATE TABLE IF NOT EXISTS flows (
    id String CODEC(ZSTD(1)),
    start_ns Int64 CODEC(Delta, ZSTD(1)),
    end_ns Int64 CODEC(Delta, ZSTD(1)),
    outcome LowCardinality(String),
    service LowCardinality(String),
    route LowCardinality(String),
    phases Array(LowCardinality(String)),
    phase_ms Array(Float64) CODEC(ZSTD(1)),
    budget_ms Array(Nullable(Float64)) CODEC(ZSTD(1)),
    total_budget_ms Nullable(Float64) CODEC(ZSTD(1)),
    request_ids Array(String) CODEC(ZSTD(1)),
    stored DateTime DEFAULT now() CODEC(Delta, ZSTD(1))
) ENGINE = MergeTree PARTITION BY toDate(stored) ORDER BY end_ns TTL stored + INTERVAL 14 DAY
SETTINGS non_replicated_deduplication_window = 10000, fsync_after_insert = 1, fsync_part_directory = 1,
    ttl_only_drop_parts = 1;

-- What waits in the collector's memory to be joined, so that a crash loses none of it.
CREATE TABLE IF NOT EXISTS inbox (
    received_ns Int64 CODEC(Delta, ZSTD(1)),
    settled_ns Int64 CODEC(Delta, ZSTD(1)),
    payload String CODEC(ZSTD(1)),
    stored DateTime DEFAULT now() CODEC(Delta, ZSTD(1))
) ENGINE = MergeTree PARTITION BY toDate(stored) ORDER BY received_ns TTL stored + INTERVAL 3 DAY
SETTINGS non_replicated_deduplication_window = 10000, fsync_after_insert = 1, fsync_part_directory = 1,
    ttl_only_drop_parts = 1;
