"""Made-up traffic that has just ended, with something for every panel to show."""

import time
from dataclasses import replace
from unittest.mock import patch

from laggard.diagnosis import diagnose
from laggard.records.rows import AgentStatus, Drop, GpuEvent, Pause, Process
from laggard.records.summary import TimeRange
from tests.support import engine_model
from tests.support.engine_model import Engine, Job, gpu_samples, ns
from tests.support.rows import request

AWKWARD = "o'brien\\' OR 1=1 -- $__interval_s, (%41) {x:String} 模型"
RESTART = "Replica blue restarted: version a → &lt;b&gt; and --max-num-seqs 8 → 32"


def scene(seconds, ago_s, seed, restarts=False):
    """The records, and their range in whole seconds."""
    origin_ns = (int(time.time()) - ago_s) * 10**9
    with patch.object(engine_model, "ORIGIN", origin_ns):
        long_prompts = [Job(f"long{at}", at, 9000, 40, "dune") for at in range(2000, seconds * 1000, 17_000)]
        faults = {"jobs": long_prompts, "stops": [(2600, 450), (9000, 500)], "slow": [(4000, 7000, 2.0, 1)]}
        records = Engine(seconds, rate=25, ranks=2, seed=seed, **faults).run()
        records.pauses = [Pause("engine", "gc", ns(9000), ns(9500))]
        readings = {"host": "node", "temperature_c": 60, "power_w": 300.0, "memory_used_bytes": 1 << 34}
        samples = gpu_samples(2, (4000, 7000), {1}, seconds, sm_clock_mhz=900, throttle_mask=0x20)
        records.gpus = [replace(sample, index=int(sample.uuid[-1]), **readings) for sample in samples]
        records.gpu_events = [GpuEvent(ns(4000), "GPU-1", "xid", code=79)]
        records.agents, records.drops = [AgentStatus(ns(1000), "node")], [Drop(ns(1000), "spool", 3)]
        for number, row in enumerate(records.requests):
            row.model = "chat" if number % 4 else AWKWARD
        cut_short = {
            "failed": {"outcome": "failed"},
            "left-soon": {"outcome": "cancelled"},
            "left-late": {"outcome": "cancelled", "queue": 1500},
            "unanswered": {"outcome": "cancelled", "queue": 1500, "output_tokens": 0, "first_token_ns": None},
        }
        records.requests += [request(name, ns(1000), model="chat", **how)[0] for name, how in cut_short.items()]
        records.requests[-1].first_chunk_ns = None
    records.requests.sort(key=lambda row: row.end_ns)
    for _, rows in records.tables():
        for row in rows:
            if hasattr(row, "replica"):
                row.replica = "blue"
    records.verdicts = list(diagnose(records))
    records.processes = []
    if restarts:
        lives = {1: (-40, "8", "a"), 2: (0, "32", "<b>")}  # By pid: when it started, its slots and its version.
        records.processes = [
            Process(t_ns, "engine", "blue", "node", pid, t_ns, version=version, settings={"--max-num-seqs": slots})
            for pid, (at_s, slots, version) in lives.items()
            for t_ns in [origin_ns + at_s * 10**9]
        ]
    return records, TimeRange(origin_ns, origin_ns + (seconds + 10) * 10**9)
