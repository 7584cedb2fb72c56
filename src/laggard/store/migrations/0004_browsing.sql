-- One verdict in 16, so that a long range is read quickly. Those with `depth >= n` are an even sample of 1 in 2^n.
CREATE TABLE IF NOT EXISTS verdict_sample
ENGINE = MergeTree PARTITION BY toDate(stored) ORDER BY (depth, end_ns) TTL stored + INTERVAL 14 DAY
SETTINGS non_replicated_deduplication_window = 10000, fsync_after_insert = 1, fsync_part_directory = 1,
    ttl_only_drop_parts = 1
EMPTY AS SELECT *, toUInt8(0) AS depth FROM verdicts;

CREATE MATERIALIZED VIEW IF NOT EXISTS to_verdict_sample TO verdict_sample AS
SELECT *, toUInt8(-log2((cityHash64(id, end_ns) % 65536 + 1) / 65536)) AS depth FROM verdicts WHERE depth >= 4;

INSERT INTO verdict_sample
SELECT *, toUInt8(-log2((cityHash64(id, end_ns) % 65536 + 1) / 65536)) AS depth FROM verdicts
WHERE depth >= 4 AND (end_ns, id) NOT IN (SELECT end_ns, id FROM verdict_sample);

-- When each source, and each value to filter by, was on a request. A row written twice changes nothing.
CREATE TABLE IF NOT EXISTS seen (
    period DateTime('UTC') CODEC(Delta, ZSTD(1)),
    key LowCardinality(String),
    value String CODEC(ZSTD(1)),
    first_ns SimpleAggregateFunction(min, Int64) CODEC(ZSTD(1)),
    last_ns SimpleAggregateFunction(max, Int64) CODEC(ZSTD(1)),
    stored SimpleAggregateFunction(max, DateTime) CODEC(Delta, ZSTD(1))
) ENGINE = AggregatingMergeTree PARTITION BY toYYYYMM(period) ORDER BY (key, period, value)
TTL stored + INTERVAL 14 DAY
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, ttl_only_drop_parts = 1;

CREATE MATERIALIZED VIEW IF NOT EXISTS to_seen TO seen AS
SELECT toStartOfHour(toDateTime(intDiv(end_ns, 1000000000), 'UTC')) AS period, key, value,
    min(end_ns) AS first_ns, max(end_ns) AS last_ns, now() AS stored
FROM requests
ARRAY JOIN
    arrayConcat(['model', 'replica', 'route', 'tenant', 'shape'], arrayMap(each -> 'source', sources),
        arrayMap(name -> concat('label.', name), mapKeys(labels))) AS key,
    arrayConcat([model, replica, route, tenant, concat(prompt_bucket, ' ', output_bucket)], sources,
        mapValues(labels)) AS value
WHERE value != ''
GROUP BY period, key, value;

INSERT INTO seen
SELECT toStartOfHour(toDateTime(intDiv(end_ns, 1000000000), 'UTC')) AS period, key, value,
    min(end_ns), max(end_ns), max(stored)
FROM requests
ARRAY JOIN
    arrayConcat(['model', 'replica', 'route', 'tenant', 'shape'], arrayMap(each -> 'source', sources),
        arrayMap(name -> concat('label.', name), mapKeys(labels))) AS key,
    arrayConcat([model, replica, route, tenant, concat(prompt_bucket, ' ', output_bucket)], sources,
        mapValues(labels)) AS value
WHERE value != ''
GROUP BY period, key, value;
