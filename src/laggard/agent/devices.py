"""The GPUs that an agent reports."""

from collections.abc import Callable, Sequence
from pathlib import Path

from laggard.agent.gpu_probes import GpuMonitor
from laggard.agent.ownership import Claims, granted_to, sees_host_pids
from laggard.records.rows import PROXY, GpuEvent, GpuSample, Process, Records
from laggard.runtime.config.settings import Settings

NONE_KNOWN = "No GPU is reported: with own_gpus a GPU counts once an engine process names it, and none has."
SOME_UNKNOWN = "The GPU of {} is not reported: own_gpus is on, and the agent cannot tell which of the node's it is."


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
        return [sample for sample in samples if self._reports(sample.uuid)], self._claims.own_events(events)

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
            elif readable.isdisjoint(self._claims.since_ns):
                lines.append(NONE_KNOWN)
        return lines

    def take_dropped(self) -> int:
        return self._monitor.take_dropped()

    def _reports(self, uuid: str) -> bool:
        return not self._only_own or uuid in self._claims.since_ns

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
