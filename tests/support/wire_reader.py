"""Plays a recorder's bytes into the agent's own listener and join, on a clock that stands still."""

import socket
import tempfile
from pathlib import Path

from laggard.agent.clock import Clock
from laggard.agent.join import Join
from laggard.agent.listener import Listener
from laggard.agent.traces import TracePicker
from laggard.records.rows import Process

EPOCH_NS = 1_790_000_000 * 10**9
_PIECE = 4096


def read_wire(data):
    """The rows of one connection."""
    join = Join(Clock(lambda: 0, lambda: EPOCH_NS), TracePicker(sample=1, kb_per_s=1000), {})
    with tempfile.TemporaryDirectory() as folder:  # pytest's own paths can be too long for a socket.
        path = Path(folder, "agent.sock")
        listener = Listener(path, join, lambda _pid: Process(EPOCH_NS, "", "pod-1"), lambda _on: True)
        try:
            with socket.socket(socket.AF_UNIX) as recorder:
                recorder.connect(str(path))
                for at in range(0, len(data), _PIECE):
                    recorder.sendall(data[at : at + _PIECE])
                    _drain(listener)
                join.records.processes = [source.process for source in join.sources]
                join.records.running = join.running(0)[1]
            _drain(listener)
        finally:
            listener.close()
            join.endings.close()
    join.settle(everything=True)
    join.forget_unclaimed()
    join.records.drops = join.losses.rows(EPOCH_NS)
    return join.records


def _drain(listener):
    while listener.poll(0):
        pass
