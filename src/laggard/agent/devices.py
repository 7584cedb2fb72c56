"""The GPUs that an agent reports."""

from collections.abc import Callable, Sequence

from laggard.gpu_probes import GpuMonitor
from laggard.records.rows import GpuEvent, GpuSample, Process
from laggard.settings import Settings


class Devices:
    def __init__(self, settings: Settings, host: str, now_ns: Callable[[], int]) -> None:
        self._on = bool(settings.gpu_hz)
        self._monitor = GpuMonitor(host=host, clock=now_ns, hz=settings.gpu_hz or 1)

    def start(self) -> None:
        if self._on:
            self._monitor.start()

    def stop(self) -> None:
        self._monitor.stop()

    def drain(self, processes: Sequence[Process]) -> tuple[list[GpuSample], list[GpuEvent]]:
        return self._monitor.drain()

    def gpu_of(self, process: Process) -> str:
        gpu = self._monitor.parent_of(process.gpu)
        if not gpu and process.rank is not None and process.pid and not process.recording:
            gpu = self._monitor.gpu_of_pid(process.pid)
        return gpu

    def not_visible(self) -> list[str]:
        return self._monitor.not_visible() if self._on else []

    def take_dropped(self) -> int:
        return self._monitor.take_dropped()
