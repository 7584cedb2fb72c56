ALTER TABLE drops ADD COLUMN IF NOT EXISTS requests Nullable(Int64) CODEC(T64, ZSTD(1)) AFTER source;
ALTER TABLE agents ADD COLUMN IF NOT EXISTS host LowCardinality(String) AFTER not_visible;

-- `batch` names an entry for good, and `sources` says whose requests it holds.
ALTER TABLE inbox ADD COLUMN IF NOT EXISTS batch String CODEC(ZSTD(1)) AFTER payload;
ALTER TABLE inbox ADD COLUMN IF NOT EXISTS sources Array(LowCardinality(String)) AFTER batch;

-- What the evaluating collector tells the others and its own next start. The latest row of a name holds.
CREATE TABLE IF NOT EXISTS notes (
    name LowCardinality(String),
    t_ns Int64 CODEC(Delta, ZSTD(1)),
    value String CODEC(ZSTD(1)),
    stored DateTime DEFAULT now() CODEC(Delta, ZSTD(1))
) ENGINE = MergeTree PARTITION BY toDate(stored) ORDER BY (name, t_ns) TTL stored + INTERVAL 3 DAY
SETTINGS non_replicated_deduplication_window = 10000, fsync_after_insert = 1, fsync_part_directory = 1,
    ttl_only_drop_parts = 1;
