"""Made-up recordings of any length, written as another recorder would write them."""

import gzip
import json
from contextlib import ExitStack
from dataclasses import replace

import msgspec

from laggard.files.recording import layout
from laggard.records.batches import expand
from laggard.records.rows import TABLES, Trace
from tests.support.engine_model import Engine, gpu_samples, host_samples, ns

LAP_S = 30


def write_lines(folder, parts):
    """`parts` are Records, of which only one is needed at a time."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "meta.json").write_text(json.dumps({"format": 1, "replica": "made-up"}))
    with ExitStack() as stack:
        files = {}
        for records in parts:
            traces = {trace.id: trace for trace in records.traces}
            tables = {name: map(layout.to_line, getattr(records, name)) for name in layout.PLAIN_TABLES}
            tables["requests"] = (layout.request_to_line(each, traces.get(each.id)) for each in records.requests)
            tables["steps"] = (layout.step_to_line(step, batch, str) for step, batch in expand(records.steps))
            for name, lines in tables.items():
                for line in lines:
                    if name not in files:
                        files[name] = stack.enter_context(gzip.open(folder / f"{name}.jsonl.gz", "wb", 1))
                    files[name].write(msgspec.json.encode(line) + b"\n")
    return folder


def laps(count, rate=6, ranks=2, seconds=LAP_S):
    """One engine with every kind of evidence, which stands still for a moment in each lap."""
    for lap in range(count):
        stop = (lap * 7919 % (seconds * 500), 200 + lap * 37 % 600)
        engine = Engine(seconds - 3, rate, ranks=ranks, output=(20, 200), seed=lap, stops=[stop])
        engine.first_number += lap * 10_000
        records = engine.run()
        for job, request in ((job, each) for job in engine.jobs for each in records.requests if each.id == job.id):
            records.traces.append(Trace(job.id, request.end_ns, chunk_ns=[ns(t + 0.4) for t in job.tokens]))
        for process in ("api", "engine", *(f"worker{rank}" for rank in range(ranks))):
            records.host += host_samples(process, (0, 0), seconds)
        records.gpus = gpu_samples(ranks, (0, 0), (), seconds)
        yield _moved(records, lap * seconds * 10**9, f"lap{lap}-")


def _moved(records, by_ns, prefix):
    def moved(name, value):
        if name in ("id", "join_ids", "leaves", "silent", "preempted"):
            return prefix + value if name == "id" else [prefix + each for each in value]
        if name == "chunk_ns":
            return [t_ns + by_ns for t_ns in value]
        return value + by_ns if isinstance(value, int) and value >= ns(0) else value

    for table, rows in records.tables():
        rows[:] = [replace(row, **{name: moved(name, getattr(row, name)) for name in row.__slots__}) for row in rows]
        rows.sort(key=TABLES[table].identity)
    return records
