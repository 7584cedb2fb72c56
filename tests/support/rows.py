"""Made-up rows."""

import random
import time

from laggard.records.latency import note_chunks
from laggard.records.rows import Records, Request, Trace

MS = 1_000_000
NOW = time.time_ns()
TOKEN_PHASES = ("frontend", "queue", "prefill", "decode", "network")  # A call with legs also has `handover`.


def request(id="r", start_ns=NOW, queue=5, prefill=20, gaps=(10, 10), **fields):
    """A streamed request. Times are milliseconds; the front end takes 1 on each side and the network 2."""
    scheduled = start_ns + round((1 + queue) * MS)
    tokens = [scheduled + round(prefill * MS)]
    for gap in gaps:
        tokens.append(tokens[-1] + round(gap * MS))
    marks = {
        "arrival_ns": start_ns,
        "submitted_ns": start_ns + MS,
        "first_scheduled_ns": scheduled,
        "first_token_ns": tokens[0],
        "last_token_ns": tokens[-1],
        "frontend_done_ns": tokens[-1] + MS,
    }
    row = Request(
        id, start_ns, tokens[-1] + 3 * MS, **{"prompt_tokens": 50, "output_tokens": len(tokens), **marks, **fields}
    )
    trace = Trace(id, row.end_ns, row.replica, chunk_ns=[t + MS for t in tokens])
    note_chunks(row, trace.chunk_ns)
    return row, trace


def traffic(count, seed=0, start_ns=NOW - 3600 * 10**9, every_ms=50):
    """Two modes, with just over 1% slow: the case that a t-digest misreads."""
    rng, records = random.Random(seed), Records()
    for index in range(count):
        gaps = [rng.lognormvariate(2.3, 0.4) for _ in range(rng.choice((0, 5, 40)))]
        queue = rng.uniform(3000, 9000) if index % 99 == 0 else rng.expovariate(0.2)
        prompt = rng.choice((20, 300, 5000))
        row, trace = request(
            f"r{index}", start_ns + index * every_ms * MS, queue, prompt / 20, gaps, prompt_tokens=prompt
        )
        records.requests.append(row)
        records.traces.append(trace)
    records.requests.sort(key=lambda row: row.end_ns)
    return records


def decoding(*names):
    """The fields of a step that these sequences join."""
    count = len(names)
    return {"join_ids": [*names], "join_prefill": [0] * count, "join_decode": [1] * count, "join_context": [1] * count}
