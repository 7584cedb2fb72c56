-- `unlisted` has the keys whose value came when too many others were in use. Rollups and `seen` leave those out.
ALTER TABLE requests ADD COLUMN IF NOT EXISTS unlisted Array(LowCardinality(String)) AFTER collective_ms;

-- `moved_from` names the store that `laggard move` copied a row from. Its rollups are copied too, so the views skip it.
ALTER TABLE requests ADD COLUMN IF NOT EXISTS moved_from LowCardinality(String) AFTER unlisted;
ALTER TABLE rollup_minute ADD COLUMN IF NOT EXISTS moved_from LowCardinality(String) AFTER metric,
    MODIFY ORDER BY (period, model, replica, route, outcome, observer, prompt_bucket, output_bucket, metric, moved_from);
ALTER TABLE rollup_hour ADD COLUMN IF NOT EXISTS moved_from LowCardinality(String) AFTER metric,
    MODIFY ORDER BY (period, model, replica, route, outcome, observer, prompt_bucket, output_bucket, metric, moved_from);

-- The gaps are joined as a list, or they would be copied for each of the 15 metrics.
ALTER TABLE to_rollup_minute MODIFY QUERY
SELECT
    toStartOfMinute(toDateTime(intDiv(end_ns, 1000000000), 'UTC')) AS period,
    if(has(unlisted, 'model'), '(others)', model) AS model,
    if(has(unlisted, 'replica'), '(others)', replica) AS replica,
    if(has(unlisted, 'route'), '(others)', route) AS route,
    outcome, observer, prompt_bucket, output_bucket, metric,
    sumMap(
        if(metric = 'itl', itl_bins, [toInt64(ceil(log(greatest(assumeNotNull(ms) * 1e6, 1)) / log(1.018)))]),
        if(metric = 'itl', itl_counts, [toInt64(1)])
    ) AS bins,
    sum(if(metric = 'itl', arraySum(itl_counts), 1)) AS samples,
    max(assumeNotNull(ms)) AS max_ms,
    max(stored) AS stored
FROM requests
ARRAY JOIN
    ['itl', 'ttft', 'tpot', 'max_gap', 'e2e', 'retry', 'frontend', 'queue', 'prefill', 'decode',
        'preprocess', 'inference', 'postprocess', 'network', 'collective'] AS metric,
    arrayResize([gap_bins], 15) AS itl_bins, arrayResize([gap_counts], 15) AS itl_counts,
    [if(empty(gap_bins), NULL, max_gap_ms), ttft_ms, tpot_ms, max_gap_ms, e2e_ms,
        retry_ms, frontend_ms, queue_ms, prefill_ms, decode_ms,
        preprocess_ms, inference_ms, postprocess_ms, network_ms, collective_ms] AS ms
WHERE ms IS NOT NULL AND moved_from = ''
GROUP BY period, model, replica, route, outcome, observer, prompt_bucket, output_bucket, metric;

ALTER TABLE to_rollup_hour MODIFY QUERY
SELECT * REPLACE (toStartOfHour(period) AS period) FROM rollup_minute WHERE moved_from = '';

ALTER TABLE to_seen MODIFY QUERY
SELECT toStartOfHour(toDateTime(intDiv(end_ns, 1000000000), 'UTC')) AS period, key, value,
    min(end_ns) AS first_ns, max(end_ns) AS last_ns, max(stored) AS stored
FROM requests
ARRAY JOIN
    arrayConcat(['model', 'replica', 'route', 'tenant', 'shape'], arrayMap(each -> 'source', sources),
        arrayMap(name -> concat('label.', name), mapKeys(labels))) AS key,
    arrayConcat([model, replica, route, tenant, concat(prompt_bucket, ' ', output_bucket)], sources,
        mapValues(labels)) AS value
WHERE value != '' AND NOT has(unlisted, key)
GROUP BY period, key, value;
