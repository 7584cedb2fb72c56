"""The GPUs that an agent reports."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from cachetools import TTLCache

from laggard.agent.gpu_probes import GpuMonitor
from laggard.records.groups import grouped
from laggard.records.rows import PROXY, GpuEvent, GpuSample, Process, Records
from laggard.runtime.config.settings import Settings

# The Xid that explains a crash may follow it, and Kubernetes waits up to 5 minutes to restart a container.
KEEP_S = 600
MAX_CLAIMS = 256
MAX_HELD_EVENTS = 256
_HOST_PID_NAMESPACE = "pid:[4026531836]"  # The kernel's PROC_PID_INIT_INO.

NONE_KNOWN = "No GPU is reported: with own_gpus a GPU counts once an engine process names it, and none has."
SOME_UNKNOWN = "The GPU of {} is not reported: own_gpus is on, and the agent cannot tell which of the node's it is."


class Claims:
    """Which of a node's GPUs belong to the engines that this agent records, and since when."""

    def __init__(self, monotonic_s: Callable[[], float] = time.monotonic) -> None:
        self._since_ns: TTLCache[str, int] = TTLCache(MAX_CLAIMS, KEEP_S, monotonic_s)
        self.uuids: frozenset[str] = frozenset()  # A copy, since the cache is not safe from other threads.
        self._held: deque[GpuEvent] = deque(maxlen=MAX_HELD_EVENTS)

    def claim(self, uuid: str, since_ns: int) -> None:
        self._since_ns[uuid] = min(since_ns, self._since_ns.get(uuid, since_ns))
        self.uuids = frozenset(self._since_ns)

    def own_events(self, events: Iterable[GpuEvent]) -> list[GpuEvent]:
        """The rest are held, since a rank names its GPU only once it has loaded the model."""
        self.uuids = frozenset(self._since_ns)  # Some may have lapsed.
        is_own = grouped([*self._held, *events], lambda event: event.t_ns >= self._since_ns.get(event.uuid, math.inf))
        self._held = deque(is_own.get(False, []), MAX_HELD_EVENTS)
        return is_own.get(True, [])


def sees_host_pids(proc: Path) -> bool:
    """The driver may list processes by the host's pids, which elsewhere are the numbers of other processes."""
    try:
        return str((proc / "self/ns/pid").readlink()) == _HOST_PID_NAMESPACE
    except OSError:
        return False


def granted_to(pid: int, proc: Path) -> list[str]:
    """The UUIDs in a process's environment, which only its own user can read.

    An index is no evidence: each container counts its GPUs from 0.
    """
    try:
        entries = (proc / str(pid) / "environ").read_bytes().split(b"\0")
    except OSError:
        return []
    for prefix in (b"CUDA_VISIBLE_DEVICES=", b"NVIDIA_VISIBLE_DEVICES="):  # The first narrows the second.
        listed = next((entry.removeprefix(prefix) for entry in entries if entry.startswith(prefix)), b"")
        names = [name.strip() for name in listed.decode(errors="replace").split(",")]
        if uuids := [name for name in names if name.startswith(("GPU-", "MIG-"))]:
            return uuids
    return []


class Devices:
    def __init__(self, settings: Settings, host: str, now_ns: Callable[[], int], proc: Path = Path("/proc")) -> None:
        self._on, self._only_own, self._proc = bool(settings.gpu_hz), settings.own_gpus, proc
        self._trusts_pids = not self._only_own or sees_host_pids(proc)
        self._claims = Claims()
        self._unplaced: list[str] = []
        self._monitor = GpuMonitor(host=host, clock=now_ns, hz=settings.gpu_hz or 1, wanted=self._reports)

    def start(self) -> None:
        if self._on:
            self._monitor.start()

    def stop(self) -> None:
        self._monitor.stop()

    def drain(self, processes: Sequence[Process]) -> tuple[list[GpuSample], list[GpuEvent]]:
        samples, events = self._monitor.drain()
        if not self._only_own:
            return samples, events
        readable, self._unplaced = self._monitor.uuids(), []
        for process in filter(_is_live_engine, processes):
            uuids = self._evidence(process)
            self._claim(process, uuids)
            if process.rank is not None and process.device != "cpu" and readable.isdisjoint(uuids):
                self._unplaced.append(process.process)
        events = self._claims.own_events(events)
        return [sample for sample in samples if self._reports(sample.uuid)], events

    def drop_others(self, records: Records) -> None:
        """For rows from dcgm-exporter, which also sees the whole node."""
        records.gpus = [sample for sample in records.gpus if self._reports(sample.uuid)]
        records.gpu_events = [event for event in records.gpu_events if self._reports(event.uuid)]

    def gpu_of(self, process: Process) -> str:
        gpu = self._monitor.parent_of(process.gpu)
        if not gpu and process.rank is not None and process.pid and not process.recording and self._trusts_pids:
            gpu = self._monitor.gpu_of_pid(process.pid)
        if gpu and self._only_own and _is_live_engine(process):
            self._claim(process, [gpu])  # It may have come and gone between two drains.
        return gpu

    def not_visible(self) -> list[str]:
        if not self._on:
            return []
        lines, readable = self._monitor.not_visible(), self._monitor.uuids()
        if self._only_own and readable:
            if self._unplaced:
                lines.append(SOME_UNKNOWN.format(", ".join(sorted(set(self._unplaced))[:8])))
            elif readable.isdisjoint(self._claims.uuids):
                lines.append(NONE_KNOWN)
        return lines

    def take_dropped(self) -> int:
        return self._monitor.take_dropped()

    def _reports(self, uuid: str) -> bool:
        return not self._only_own or uuid in self._claims.uuids

    def _evidence(self, process: Process) -> list[str]:
        """The best there is: the process's word, then the driver's, then what it was allowed to use."""
        uuids = [process.gpu] if process.gpu else []
        if not uuids and process.pid:
            uuids = self._monitor.gpus_of_pid(process.pid) if self._trusts_pids else []
            uuids = uuids or granted_to(process.pid, self._proc)
        return [self._monitor.parent_of(uuid) for uuid in uuids]

    def _claim(self, process: Process, uuids: list[str]) -> None:
        for uuid in uuids:
            self._claims.claim(uuid, process.started_ns or process.t_ns)


def _is_live_engine(process: Process) -> bool:
    return not process.recording and process.process != PROXY
