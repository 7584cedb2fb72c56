"""Writes what the sidecar kept as a recording folder, without the agent and the packages that it needs."""

import dataclasses
import gzip
import json
import os
import socket
import time
from collections import defaultdict
from pathlib import Path

from children import EVENTS, GPUS

from laggard.records import wire
from laggard.records.batches import expand
from laggard.records.rows import Process, Step


def write(kept: Path, folder: Path) -> dict[str, list[dict]]:
    """Returns the lines, by table."""
    events = defaultdict(list)
    for line in (kept / EVENTS).read_text().splitlines():
        for kind, fields in json.loads(line):
            events[kind].append(wire.EVENTS[kind](*fields))
    offset_ns = min(time.time_ns() - time.monotonic_ns() for _ in range(3))

    def at(**instants: int | None) -> dict:
        return {name: None if ns is None else ns + offset_ns for name, ns in instants.items()}

    def span(event) -> dict:
        fields = event._asdict()
        return at(start=fields.pop("start_ns"), end=fields.pop("end_ns")) | fields

    facts = events["hello"][-1].facts
    process = {field.name: facts[field.name] for field in dataclasses.fields(Process) if field.name in facts}
    process |= {"host": socket.gethostname(), "pid": os.getpid()}
    gpus = [json.loads(line) for line in (kept / GPUS).read_text().splitlines()]
    tables = {
        "requests": [_request(event, at, offset_ns) for event in events["end"]],
        "steps": [
            at(start=step.start_ns, end=step.end_ns)
            | {"step": step.step, "running": step.running, "waiting": step.waiting}
            | {"batch": batch and [{"id": name, **work._asdict()} for name, work in batch.items()]}
            for step, batch in expand(map(_step, events["step"]))
        ],
        "ranks": [span(event) | {"gpu": process.get("gpu", "")} for event in events["rank"]],
        "pauses": [span(event) | {"process": process["process"]} for event in events["pause"]],
        "gpus": [{"t": sample.pop("t_ns"), **sample} for sample in gpus],
        "processes": [process | at(t=step.end_ns) for step in events["step"] if step.full],
    }
    folder.mkdir(exist_ok=True)
    for table, lines in tables.items():
        with gzip.open(folder / f"{table}.jsonl.gz", "wt") as file:
            file.writelines(json.dumps({k: v for k, v in line.items() if v != ""}) + "\n" for line in lines)
    meta = {key: process.get(key) for key in ("engine", "version", "model", "device")}
    (folder / "meta.json").write_text(json.dumps({"format": 1, "replica": process["host"], **meta}, indent=1) + "\n")
    return tables


def _request(event: wire.Ended, at, offset_ns: int) -> dict:
    opened, chunks = wire.Opened(*event.opened), wire.Chunks(*event.chunks)  # The engine's outputs fit one event.
    return at(
        arrival=opened.start_ns,
        submitted=opened.submitted_ns,
        first_scheduled=event.first_scheduled_ns,
        first_token=event.first_token_ns,
        last_token=event.last_token_ns,
        server_done=event.end_ns,
    ) | {
        "id": opened.id,
        "prompt_tokens": opened.prompt_tokens,
        "output_tokens": event.output_tokens,
        "server_chunks": [ns + offset_ns for ns in chunks.chunk_ns],
    }


def _step(event: wire.Stepped) -> Step:
    step = Step(event.step, event.start_ns, event.end_ns, full=event.full, leaves=list(event.leaves))
    step.running, step.waiting = event.running, event.waiting
    if event.joins:
        step.join_ids, step.join_prefill, step.join_decode, step.join_context = zip(*event.joins, strict=True)
    return step
