"""Several of an engine's processes in this one, each with its own recorder and its own reading of a virtual clock."""

import random
import sys
import time
from collections.abc import Iterator

from lab.sim.plan import EPOCH_NS, REPLICA, START_NS, monotonic_ns
from laggard.engines.vllm.plugin import plugin
from laggard.records import wire
from laggard.sdk.channel import FLUSH_S, Channel

SAMPLE_S = 0.1


class Process:
    current: "Process"

    def __init__(self, pid: int, now: float, cpu_share: float) -> None:
        self.pid, self.now, self.recorder = pid, now, None
        self.lines: list[tuple[int, bytes]] = []
        self._born = self._flushed = now
        self._cpu_share = cpu_share
        self._outer: list[Process] = []

    def __enter__(self) -> "Process":
        Process.current.recorder = plugin._recorder
        self._outer.append(Process.current)
        Process.current, plugin._recorder = self, self.recorder
        return self

    def __exit__(self, *_: object) -> None:
        self.recorder = plugin._recorder
        if self.now - self._flushed >= FLUSH_S:
            self.flush()
        Process.current = self._outer.pop()
        plugin._recorder = Process.current.recorder

    def wait_until(self, seconds: float) -> None:
        if seconds > self.now:
            if seconds - self._flushed >= FLUSH_S:
                self.flush()
            self.now = seconds

    def flush(self) -> None:
        """In place of the recorder's thread."""
        self._flushed = self.now
        while self.recorder and (line := self.recorder._channel._next_line()):
            self.lines.append((monotonic_ns(self.now), line))

    def host_samples(self, end: float, rng: random.Random) -> Iterator[tuple[int, bytes]]:
        """Of a host with cores to spare."""
        row = {"process": self.recorder._channel.facts["process"], "replica": REPLICA, "pid": self.pid}
        cpu_ns = waited_ns = 0
        for tick in range(1, int((end - self._born) / SAMPLE_S) + 2):
            now_ns = monotonic_ns(self._born + tick * SAMPLE_S)
            waited = min(0.2, 0.002 * rng.paretovariate(1.5))
            waited_ns += round(SAMPLE_S * 1e9 * waited)
            cpu_ns += round(SAMPLE_S * 1e9 * (1 - waited) * self._cpu_share)
            row |= {"t_ns": now_ns + EPOCH_NS, "state": "R" if rng.random() < self._cpu_share else "S"}
            row |= {"cpu_ns": cpu_ns, "process_cpu_ns": cpu_ns, "runqueue_wait_ns": waited_ns}
            yield now_ns, wire.line([wire.Sampled("host", row)])


def _now_ns() -> int:
    return START_NS + round(Process.current.now * 1e9)


def take_over_clocks() -> None:
    """A thread's CPU time runs with the clock, since an engine's threads spin while they wait."""
    Process.current = Process(0, 0, 0)
    Channel.start = lambda _channel: None
    for module in (time, *(module for name, module in sys.modules.items() if name.startswith("laggard."))):
        for clock in {"monotonic_ns", "thread_time_ns"} & vars(module).keys():
            setattr(module, clock, _now_ns)
