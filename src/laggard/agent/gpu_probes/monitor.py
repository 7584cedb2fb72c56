"""Starts NVML and a watcher for each GPU, and answers from what they last saw."""

import math
import socket
import threading
import time
from collections.abc import Callable

import pynvml

from laggard.agent.gpu_probes import notes
from laggard.agent.gpu_probes.watcher import Setup, Watcher
from laggard.agent.outbox import Outbox
from laggard.errors import LaggardError
from laggard.records.rows import GpuEvent, GpuSample

MAX_OVERRUN_S = 0.5
MAX_SAMPLES = 4800  # A minute of 8 GPUs at 10 Hz.
MAX_EVENTS = 1000
RETRY_START_S = 5.0


class Round:
    """One thread that reads GPUs in turn, since waking a thread costs more than a reading.

    When a round overruns, the GPU that holds it up keeps that thread and the others move to a new one.
    """

    def __init__(self, watchers: list[Watcher], period_s: float, stopping: threading.Event) -> None:
        self._watchers, self._period_s, self._stopping = watchers, period_s, stopping
        self._lock = threading.Lock()
        self._current: Watcher | None = None
        self._began_s = 0.0
        threading.Thread(target=self._run, name="laggard-gpus", daemon=True).start()

    def shed(self, limit_s: float) -> list[Watcher]:
        """If this round has run for longer than the limit, gives up every GPU but the one being read."""
        with self._lock:
            if self._current is None or time.monotonic() - self._began_s <= limit_s:
                return []
            others = [watcher for watcher in self._watchers if watcher is not self._current]
            self._watchers = [self._current]
            return others

    def _run(self) -> None:
        due_s = time.monotonic()
        while not self._stopping.is_set():
            self._began_s = time.monotonic()
            for watcher in self._watchers:
                with self._lock:
                    if watcher not in self._watchers:
                        break
                    self._current = watcher
                watcher.sample()
            with self._lock:
                self._current = None
            # Missed turns are not made up: a slow driver must not be called without rest.
            now_s = time.monotonic()
            due_s = max(due_s + self._period_s, now_s + self._period_s / 10)
            time.sleep(due_s - now_s)


class GpuMonitor:
    """NVML calls have no timeout and cannot be interrupted, so only daemon threads make them."""

    def __init__(
        self,
        *,
        host: str,
        clock: Callable[[], int],
        hz: float = 10.0,
        hung_after_s: float = 2.0,
        wanted: Callable[[str], bool] = lambda uuid: True,
    ) -> None:
        """A GPU whose UUID is not `wanted` is read only once a second, and its troubles go unmentioned."""
        if not (math.isfinite(hz) and hz > 0):
            raise LaggardError(f"The GPU sampling rate is {hz} Hz; give a rate above 0, such as 10.")
        self._period_s = 1 / hz
        self._setup = Setup(host, clock, hung_after_s, Outbox(MAX_SAMPLES), Outbox(MAX_EVENTS), wanted)
        self._stopping: threading.Event | None = None
        self._watchers: list[Watcher] = []
        self._starting_since_s: float | None = None
        self._failure = ""

    def start(self) -> None:
        if self._stopping is None:
            self._stopping = threading.Event()
            threading.Thread(target=self._run, args=(self._stopping,), name="laggard-nvml", daemon=True).start()

    def stop(self) -> None:
        """Does not wait. NVML stays initialised, since shutting it down under a call in flight is not safe."""
        if self._stopping is not None:
            self._stopping.set()
            self._stopping = None

    def drain(self) -> tuple[list[GpuSample], list[GpuEvent]]:
        for watcher in self._watchers:
            watcher.check_hung()
        return self._setup.samples.drain(), self._setup.events.drain()

    def take_dropped(self) -> int:
        """Rows lost to a full buffer since the last call."""
        return self._setup.samples.take_dropped() + self._setup.events.take_dropped()

    def not_visible(self) -> list[str]:
        since_s = self._starting_since_s
        if since_s is not None and time.monotonic() - since_s > self._setup.hung_after_s:
            return [notes.START_HUNG]
        if self._failure:
            return [self._failure]
        watchers = [watcher for watcher in self._watchers if not watcher.uuid or self._setup.wanted(watcher.uuid)]
        problems = {watcher: watcher.problem() for watcher in watchers}
        gaps = {watcher.index: watcher.gaps() for watcher, problem in problems.items() if not problem}
        return [problem for problem in problems.values() if problem] + notes.gaps(gaps)

    def uuids(self) -> set[str]:
        return {watcher.uuid for watcher in self._watchers if watcher.uuid}

    def gpus_of_pid(self, pid: int) -> list[str]:
        return [sample.uuid for sample in self.latest() if pid in sample.pids]

    def gpu_of_pid(self, pid: int) -> str:
        """The UUID of the one GPU that lists this process, or ""."""
        uuids = self.gpus_of_pid(pid)
        return uuids[0] if len(uuids) == 1 else ""

    def parent_of(self, uuid: str) -> str:
        """The physical GPU of a MIG device. Anything else comes back unchanged."""
        bare = _bare(uuid)
        return next((sample.uuid for sample in self.latest() if bare in map(_bare, sample.mig_uuids)), uuid)

    def wait_until_read(self, timeout_s: float) -> bool:
        """Blocks until each GPU has a full reading or has failed. False if the time ran out."""
        deadline_s = time.monotonic() + timeout_s
        while not (self._failure or (self._watchers and all(watcher.settled() for watcher in self._watchers))):
            if time.monotonic() >= deadline_s:
                return False
            time.sleep(0.01)
        return True

    def latest(self) -> list[GpuSample]:
        return [sample for watcher in self._watchers if (sample := watcher.latest)]

    def _run(self, stopping: threading.Event) -> None:
        # A sidecar can start before the driver is installed, so keep trying.
        while not stopping.is_set():
            self._starting_since_s = time.monotonic()
            try:
                pynvml.nvmlInit()
                count = pynvml.nvmlDeviceGetCount()
                driver_version = _driver_version()
                self._failure = "" if count else notes.NO_GPUS
            except Exception as error:
                count, self._failure = 0, notes.start_failed(error)
            self._starting_since_s = None
            if count and not stopping.is_set():
                self._watchers = [Watcher(index, driver_version, self._setup, stopping) for index in range(count)]
                self._supervise(stopping)
            stopping.wait(RETRY_START_S)

    def _supervise(self, stopping: threading.Event) -> None:
        """Keeps every GPU read until told to stop. Never calls NVML itself."""
        limit_s = min(self._period_s, MAX_OVERRUN_S)
        rounds = [Round(self._watchers, self._period_s, stopping)]
        while not stopping.wait(limit_s):
            rounds += [Round(others, self._period_s, stopping) for each in rounds if (others := each.shed(limit_s))]


def survey(timeout_s: float) -> tuple[list[GpuSample], list[str]]:
    """One reading of each GPU that answers in time, and what cannot be seen."""
    monitor = GpuMonitor(host=socket.gethostname(), clock=time.time_ns, hung_after_s=timeout_s / 2)
    monitor.start()
    finished = monitor.wait_until_read(timeout_s)
    samples, lines = monitor.latest(), monitor.not_visible()
    monitor.stop()
    if not finished:
        lines.append(notes.unfinished(timeout_s))
    return samples, lines


def _driver_version() -> str:
    try:
        return str(pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError:  # Costs only the counters whose ids depend on it.
        return ""


def _bare(uuid: str) -> str:
    return uuid.lower().removeprefix("mig-").removeprefix("gpu-")
