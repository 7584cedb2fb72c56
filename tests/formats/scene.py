"""What the samples hold: a few rows of every table, with as many fields set as make sense together."""

import dataclasses
import types
import typing

from laggard.records import rows as r
from laggard.records.alerts import Alert
from laggard.records.batches import Work, compress
from laggard.records.verdicts import set_charges
from tests.support.rows import MS, request

T0 = 1_790_000_000 * 10**9
REPLICA, GPU = "pod-1", "GPU-00000000-0000-0000-0000-000000000001"
RECEIVER = "http://127.0.0.1:9/hook"  # It only names the outbox; nothing is sent.
FIRING = Alert(
    "ObjectiveBreached",
    T0,
    "P99 TTFT is 2 s",
    "ticket",
    {"tenant": "Zoë"},
    None,
    "Why",
    "queueing",
    "b",
    "Scale",
    "a",
    "b",
)
RESOLVED = dataclasses.replace(FIRING, name="EngineHung", ends_ns=T0 + 60_000 * MS)


def scene():
    records = r.Records()
    labels = {"replica": REPLICA, "model": "m", "tenant": "Zoë 中", "labels": {"zone": "b"}, "gpus": [GPU]}
    for index, outcome in enumerate(("completed", "completed", "failed", "cancelled")):
        more = {"outcome": outcome, "sources": ["recorder"], "engine_ids": [f"e{index}"], "span_ids": [f"{index:016x}"]}
        row, trace = request(f"r{index}", T0 + index * MS, 5 + 100 * index, **labels, **more)
        trace.reason, trace.chunk_tokens = "slow", [1, 1, 1]
        records.requests.append(_filled(row) if index else row)
        records.traces.append(trace)
    records.requests[1].sampling = ["random", "logprobs"]
    first, beat_ns = records.requests[0], T0 + 400 * MS
    blamed = [{"request": "r1", "tenant": "t", "prompt_tokens": 9, "ms": 4.0}]
    behind = {"cause": "rank_straggler", "ms": 3.0, "culprits": [{"rank": 1, "gpu": GPU, "ms": 3.0}]}
    charge = {"cause": "queueing", "ms": 5.0, "basis": "measured", "subject": "s", "culprits": blamed, "behind": behind}
    verdict = r.Verdict(first.id, first.end_ns, 1, 49.0, 44.0, ["queueing"], [5.0], [5.0], [0.0])
    records.verdicts = [_filled(set_charges(verdict, [charge]))]
    records.running = [r.Request("open", T0, beat_ns, "running", arrival_ns=T0, **labels)]
    records.legs = [r.Request("p", T0, T0 + MS, leg="prefill", leg_key="p-0", **labels)]
    batches = [{"e0": Work(50, 0, 0)}, {"e0": Work(0, 1, 50), "e1": Work(50, 0, 0)}, {"e1": Work(0, 1, 50)}]
    for number in range(len(batches)):
        start_ns = T0 + (6 + 20 * number) * MS
        marks = {"scheduled_ns": start_ns + MS, "executed_ns": start_ns + 19 * MS}
        records.steps.append(_filled(r.Step(number, start_ns, start_ns + 20 * MS, REPLICA, "s", **marks)))
        records.ranks += [_filled(r.RankStep(number, n, start_ns, start_ns + MS, REPLICA, "s", GPU)) for n in (0, 1)]
    records.steps[1].silent, records.steps[2].preempted = ["e1"], ["e0"]
    records.steps[0].blocked = "e1"
    records.steps = list(compress(zip(records.steps, batches, strict=True)))
    records.pauses = [_filled(r.Pause("engine", "gc", T0 + MS, T0 + 3 * MS, REPLICA))]
    records.waits = [_filled(r.Wait("e1", "adapter", T0 + MS, T0 + 3 * MS, REPLICA))]
    records.host = [_filled(r.HostSample(T0, "engine", REPLICA, state="R"))]
    records.gauges = [_filled(r.Gauge(T0, REPLICA))]
    phases = {"phases": ["context", "generation"], "phase_ms": [10.0, 50.0], "budget_ms": [20.0, None]}
    records.flows = [_filled(r.Flow("ab" * 16, T0, T0 + 60 * MS, request_ids=["r0"], **phases))]
    lists = {"pids": [7], "mig_uuids": ["MIG-1"]}
    records.gpus = [_filled(r.GpuSample(T0, GPU, **lists)), r.GpuSample(T0 + 100 * MS, GPU)]
    records.gpu_events = [_filled(r.GpuEvent(T0, GPU, "xid", code=79))]
    facts = {"started_ns": T0 - 10**12, "settings": {"--max-num-seqs": "8"}, "not_visible": ["No ranks."]}
    records.processes = [_filled(r.Process(T0, "engine", REPLICA, **facts))]
    records.agents = [r.AgentStatus(beat_ns, REPLICA, False, 1, 4096, ["No NVML."])]
    records.drops = [_filled(r.Drop(T0, "recorder", 100))]
    return records


def _filled(row):
    """Each label and number that is still unset gets a value of its own, so that none can be lost or swapped unseen."""
    for place, field in enumerate(dataclasses.fields(row), 1):
        kind = typing.get_args(field.type)[0] if isinstance(field.type, types.UnionType) else field.type
        if getattr(row, field.name) in ("", None) and field.name not in (*r.INSTANTS, "leg"):
            setattr(row, field.name, {str: field.name, int: place, float: place / 64}.get(kind))
    return row
