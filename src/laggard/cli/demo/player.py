"""Plays a recording to an agent as the events that its recorders once sent, moved so that it has just ended."""

import socket
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from laggard.files.recording.read import read_recordings
from laggard.records import wire
from laggard.records.batches import expand
from laggard.records.rows import Records

RECORDING = Path(__file__).with_name("recording")
SPEED = 25

Timed = tuple[int, str, tuple[Any, ...]]  # When it was sent, by which process, and the event.


def play(agent: Path, folder: Path = RECORDING) -> int:
    """Returns the number of requests played."""
    records = read_recordings([folder])
    end_ns = max(row.end_ns for rows in (records.requests, records.steps) for row in rows)
    script = _Script(records, time.monotonic_ns() - end_ns, time.time_ns() - end_ns)
    events = sorted(script.events(), key=lambda timed: timed[0])
    with ExitStack() as stack:
        connections = {}
        for name, hello in script.hellos().items():
            connections[name] = stack.enter_context(socket.socket(socket.AF_UNIX))
            connections[name].connect(str(agent))
            connections[name].sendall(wire.line([hello]))
        began = time.monotonic()
        for t_ns, process, event in events:
            if (early_s := began + (t_ns - events[0][0]) / 1e9 / SPEED - time.monotonic()) > 0.01:
                time.sleep(early_s)
            connections[process].sendall(wire.line([event]))
        # Closing with replies unread would reset the connection; this waits until the agent has read it all.
        for connection in connections.values():
            connection.shutdown(socket.SHUT_WR)
            while connection.recv(4096):
                pass
    return len(records.requests)


class _Script:
    def __init__(self, records: Records, to_monotonic_ns: int, to_now_ns: int) -> None:
        self._records, self._to_monotonic_ns, self._to_now_ns = records, to_monotonic_ns, to_now_ns
        self._workers = {process.rank: process.process for process in records.processes}

    def hellos(self) -> dict[str, wire.Hello]:
        hellos = {}
        for process in self._records.processes:
            started_ns = process.started_ns and process.started_ns + self._to_now_ns
            moved = replace(process, t_ns=process.t_ns + self._to_now_ns, started_ns=started_ns)
            hellos[process.process] = wire.Hello(wire.VERSION, asdict(moved))
        return hellos

    def events(self) -> Iterator[Timed]:
        yield from self._requests()
        yield from self._steps()
        for rank in self._records.ranks:
            yield rank.end_ns, self._workers[rank.rank], self._event(wire.RankStepped, rank)
        for pause in self._records.pauses:
            yield pause.end_ns, pause.process, self._event(wire.Paused, pause, generation=None, collected=None)
        for wait in self._records.waits:
            yield wait.end_ns, "engine", self._event(wire.Waited, wait)
        for table in ("host", "gpus", "gpu_events"):
            for sample in getattr(self._records, table):
                moved = replace(sample, t_ns=sample.t_ns + self._to_now_ns)
                yield sample.t_ns, "engine", wire.Sampled(table, asdict(moved))

    def _event(self, kind: Any, row: object, **given: object) -> Any:
        """Takes each field that is not given from the row's field of that name."""
        values = {name: given[name] if name in given else getattr(row, name) for name in kind._fields}
        moments = {name: t for name, t in values.items() if name.endswith("_ns") and isinstance(t, int) and t > 10**17}
        return kind(**values | {name: t + self._to_monotonic_ns for name, t in moments.items()})

    def _requests(self) -> Iterator[Timed]:
        traces = {(trace.end_ns, trace.id): trace for trace in self._records.traces if trace.streamed}
        # The agent works these out from the steps, as it did the first time.
        from_steps = dict.fromkeys(("first_scheduled_ns", "first_token_ns", "last_token_ns"))
        for key, request in enumerate(self._records.requests):
            opened = self._event(wire.Opened, request, key=key)
            yield request.start_ns, "api", opened
            for engine_id in request.engine_ids if request.queued_ns else ():
                queued = self._event(wire.Queued, None, engine_id=engine_id, t_ns=request.queued_ns)
                yield request.queued_ns or 0, "engine", queued
            chunks = wire.Chunks(key, 0, (), ())
            if trace := traces.get((request.end_ns, request.id)):
                chunks = wire.Chunks(key, 0, [t + self._to_monotonic_ns for t in trace.chunk_ns], trace.chunk_tokens)
            ended = self._event(wire.Ended, request, opened=opened, chunks=chunks, traceparent="", **from_steps)
            yield request.end_ns, "api", ended

    def _steps(self) -> Iterator[Timed]:
        steps = self._records.steps
        last_step = {name: steps[-1].step for request in self._records.requests for name in request.engine_ids}
        last_step |= {member: step.step for step, batch in expand(steps) for member in batch or ()}
        finished = defaultdict(list)
        for name, number in last_step.items():
            finished[number].append(name)
        for step in steps:
            joins = list(zip(step.join_ids, step.join_prefill, step.join_decode, step.join_context, strict=True))
            event = self._event(wire.Stepped, step, previous_ns=None, joins=joins, finished=finished[step.step])
            yield step.end_ns, "engine", event
