"""Fills a store with a made-up day: 4 replicas of 2 GPUs, 20 tenants, 2 routes, 20 shapes, and a bad half hour."""

import time
from collections.abc import Callable

from laggard.diagnosis import VERSION
from laggard.records.shapes import OUTPUT_EDGES, PROMPT_EDGES
from laggard.records.sketch import GAMMA
from laggard.store import notes
from laggard.store.database import Database
from laggard.store.rolling import roll_up

DAY_NS = 86_400 * 10**9
ROWS_AT_ONCE = 62_500  # Larger inserts are slower.

_DRAWN = """
WITH (salt -> (intHash64(number * 16 + salt) % 1000000 + 1) / 1000001) AS uniform
SELECT number, concat('cmpl-', lower(hex(intHash64(number)))) AS id,
    {start} + toInt64(number) * {every} AS end_ns, toDateTime(intDiv(end_ns, 1000000000)) AS stored,
    if(uniform(0) < 0.002, 'failed', 'completed') AS outcome, 'llama-3.1-8b' AS model,
    concat('replica-', number % 4) AS replica, concat('tenant-', toInt64(uniform(1) * 20)) AS tenant,
    if(uniform(2) < 0.8, '/v1/chat/completions', '/v1/completions') AS route,
    toInt64(30 * pow(400, uniform(3))) AS prompt_tokens, toInt64(8 * pow(100, uniform(4))) AS output_tokens,
    -log(uniform(5)) * 20 AS queue_ms, prompt_tokens / 20 AS prefill_ms, 8 + 4 * uniform(6) AS gap_ms,
    if(uniform(7) < if(abs(number / {requests} - 0.7) < 0.01, 0.5, 0.005), 4000 + 9000 * uniform(8), 9 * uniform(8))
        AS stall_ms,
    gap_ms * (output_tokens - 1) + stall_ms AS decode_ms, 1 + queue_ms + prefill_ms AS ttft_ms,
    gap_ms + stall_ms AS max_gap_ms, ttft_ms + decode_ms + 2 AS e2e_ms, end_ns - toInt64(e2e_ms * 1e6) AS start_ns,
    concat('cmpl-', lower(hex(intHash64(number - number % 50)))) AS culprit
FROM numbers({first}, {count})
"""
_AS_DRAWN = "id end_ns stored outcome model replica tenant route prompt_tokens output_tokens ttft_ms max_gap_ms"
_BIN = f"toInt64(ceil(log({{}} * 1e6) / log({GAMMA})))"
_REQUESTS = {
    **{name: name for name in f"{_AS_DRAWN} start_ns queue_ms prefill_ms decode_ms e2e_ms".split()},
    "observer": "'server'",
    "sources": "['recorder']",
    "clock": "'epoch'",
    "submitted_ns": "start_ns + 1000000",
    "first_scheduled_ns": "start_ns + toInt64((1 + queue_ms) * 1e6)",
    "first_token_ns": "start_ns + toInt64(ttft_ms * 1e6)",
    "last_token_ns": "end_ns - 2000000",
    "frontend_done_ns": "end_ns - 1000000",
    "max_gap_ns": "toInt64(max_gap_ms * 1e6)",
    "gap_bins": f"[{', '.join(map(_BIN.format, ('gap_ms * 0.9', 'gap_ms * 0.95', 'max_gap_ms')))}]",
    "gap_counts": "[3, output_tokens - 5, 1]",
    "prompt_bucket": f"roundDown(prompt_tokens, {list(PROMPT_EDGES)})",
    "output_bucket": f"roundDown(output_tokens, {list(OUTPUT_EDGES)})",
    "tpot_ms": "(decode_ms + 2) / (output_tokens - 1)",
    "frontend_ms": "2",
    "network_ms": "1",
}
_VERDICTS = {
    **{name: name for name in _AS_DRAWN.split()},
    "version": str(VERSION),
    "latency_ms": "e2e_ms",
    "own_ms": "e2e_ms - stall_ms - queue_ms",
    "causes": "['prefill_stall', 'queueing']",
    "cause_ms": "[stall_ms, queue_ms]",
    "cause_ttft_ms": "[0, queue_ms]",
    "cause_gap_ms": "[stall_ms, 0]",
    "from_steps": "true",
    "cause_basis": "['measured', 'measured']",
    "culprit_cause": "['prefill_stall']",
    "culprit_is_behind": "[false]",
    "culprit_kind": "['request']",
    "culprit_name": "[culprit]",
    "culprit_tenant": "['tenant-7']",
    "culprit_prompt_tokens": "[9000]",
    "culprit_rank": "[NULL]",
    "culprit_gpu": "['']",
    "culprit_ms": "[stall_ms]",
}
_OF_EIGHT = {"replica": "concat('replica-', intDiv(number % 8, 2))", "rank": "number % 2"}
_GPU = "concat('GPU-', number % 8)"
_OTHERS = {  # For each table, how many requests there are to one of its rows, and its columns.
    "ranks": (
        10,
        {
            **_OF_EIGHT,
            "step": "intDiv(number, 8)",
            "gpu": _GPU,
            "start_ns": "t_ns",
            "end_ns": "t_ns + 11000000",
            "step_ns": "10000000 + noise * 1000",
            "collective_ns": "1000000 + noise * 1000",
        },
    ),
    "gpus": (
        10,
        {
            "t_ns": "t_ns",
            "uuid": _GPU,
            "name": "'H100'",
            "sm_clock_mhz": "1900 + noise % 80",
            "temperature_c": "60 + noise % 9",
            "power_w": "400 + noise / 10",
            "throttle_mask": "0",
        },
    ),
    "processes": (
        150,
        {**_OF_EIGHT, "t_ns": "t_ns", "process": "concat('worker', number % 2)", "engine": "'vllm'", "gpu": _GPU},
    ),
    "flows": (
        20,
        {
            "id": "hex(intHash64(number))",
            "start_ns": "t_ns - (905 + 2 * noise) * 1000000",
            "end_ns": "t_ns",
            "outcome": "'completed'",
            "route": "concat('/ask/', number % 3)",
            "phases": "['input', 'context', 'generation']",
            "phase_ms": "[5, noise, 900 + noise]",
            "budget_ms": "[NULL, 950, NULL]",
        },
    ),
}


def fill(database: Database, requests: int, progress: Callable[[int], None], hours: int = 24) -> None:
    """With the requests of only the last `hours` of that day."""

    def insert(table: str, columns: dict[str, str], source: str) -> None:
        database.insert_query(table, list(columns), f"SELECT {', '.join(columns.values())} {source}")

    start_ns = time.time_ns() - DAY_NS
    first_request = requests - requests * hours // 24
    for first in range(0, requests, ROWS_AT_ONCE):
        count = min(ROWS_AT_ONCE, requests - first)
        drawn = _DRAWN.format(start=start_ns, every=DAY_NS // requests, requests=requests, first=first, count=count)
        insert("verdicts", _VERDICTS, f"FROM ({drawn})")
        if first + count > first_request:
            insert("requests", _REQUESTS, f"FROM ({drawn}) WHERE number >= {first_request}")
        progress(first + count)
    for table, (one_in, columns) in _OTHERS.items():
        count = requests // one_in
        times = f"{start_ns} + toInt64(intDiv(number, 8)) * {8 * DAY_NS // count} AS t_ns"
        insert(
            table, columns, f"FROM (SELECT number, {times}, intHash32(number) % 1000 AS noise FROM numbers({count}))"
        )
    until_s = roll_up(database)
    for note in (notes.JOINED, notes.JUDGED):  # Or a collector would take the whole day for new.
        notes.put(database, note, until_s + 1)
