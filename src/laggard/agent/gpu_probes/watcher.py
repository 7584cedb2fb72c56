"""Samples one GPU and hears its errors. It knows whether the GPU is well, lost or not answering."""

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pynvml

from laggard.agent.gpu_probes import notes, nvml
from laggard.agent.gpu_probes.nvml import NvmlDevice
from laggard.agent.gpu_probes.probes import DeviceReader
from laggard.agent.outbox import Outbox
from laggard.records.rows import GpuEvent, GpuSample

XID = 0x8
EVENT_KINDS = {0x1: "ecc_corrected", 0x2: "ecc_uncorrected", XID: "xid"}
WAIT_MS = 1000
LISTEN_AGAIN_S = 1.0
# A storm of one error must not push a different one out of the buffer.
REPEAT_S = 1.0

RETRY_S = 1.0
UNWANTED_EVERY_S = 1.0


class EventListener:
    """Waits for one GPU's Xid and ECC errors. The Xid that explains a hang arrives while sampling is stuck."""

    def __init__(self, handle: nvml.Handle, report: Callable[[str, int | None], None]) -> None:
        self.gap: str | None = None  # Why Xid errors cannot be seen. None until it has tried.
        self._handle, self._report = handle, report
        self._reported_s: dict[tuple[str, int | None], float] = {}

    def run(self, is_needed: Callable[[], bool]) -> None:
        while is_needed():
            try:
                self._listen(is_needed)
            except Exception as error:
                self.gap = notes.reason(error)
                if nvml.is_unsupported(error):
                    return
                time.sleep(LISTEN_AGAIN_S)

    def _listen(self, is_needed: Callable[[], bool]) -> None:
        # One unsupported bit would void the whole registration.
        wanted = pynvml.nvmlDeviceGetSupportedEventTypes(self._handle) & sum(EVENT_KINDS)
        if not wanted:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        event_set = pynvml.nvmlEventSetCreate()
        try:
            pynvml.nvmlDeviceRegisterEvents(self._handle, wanted, event_set)
            self.gap = "" if wanted & XID else notes.UNSUPPORTED
            while is_needed():
                with contextlib.suppress(pynvml.NVMLError_Timeout):
                    event = pynvml.nvmlEventSetWait_v2(event_set, WAIT_MS)
                    if kind := EVENT_KINDS.get(event.eventType):
                        self._heard(kind, nvml.uint63(event.eventData) if kind == "xid" else None)
        finally:
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlEventSetFree(event_set)

    def _heard(self, kind: str, code: int | None) -> None:
        now_s = time.monotonic()
        if now_s - self._reported_s.get((kind, code), -REPEAT_S) >= REPEAT_S:
            self._reported_s[kind, code] = now_s
            self._report(kind, code)


@dataclass(frozen=True)
class Setup:
    """What all the GPUs' watchers share."""

    host: str
    clock: Callable[[], int]
    hung_after_s: float
    samples: Outbox[GpuSample]
    events: Outbox[GpuEvent]
    wanted: Callable[[str], bool]


class Watcher:
    """Only `sample` calls NVML. The rest is safe from any thread."""

    def __init__(self, index: int, driver_version: str, setup: Setup, stopping: threading.Event) -> None:
        self.index = index
        self.uuid = ""
        self.latest: GpuSample | None = None  # Outlives the GPU, so that its ranks stay tied to it.
        self._driver_version, self._setup, self._stopping = driver_version, setup, stopping
        self._reader: DeviceReader | None = None
        self._listener: EventListener | None = None
        self._failure = ""
        self._retry_s = 0.0
        self._lock = threading.Lock()
        self._busy_since_s: float | None = None
        self._hung = False

    def sample(self) -> None:
        if self._stopping.is_set() or time.monotonic() < self._retry_s:
            return
        self._busy_since_s = started_s = time.monotonic()
        sample = None
        try:
            reader, t_ns = self._reader or self._open(), self._setup.clock()
            sample = GpuSample(t_ns, self.uuid, self._setup.host, index=self.index, **reader.read(started_s))
        except Exception as error:
            self._fail(error)
        overdue = self.check_hung()
        with self._lock:
            self._busy_since_s, self._hung = None, False
        # The values of an overdue reading do not belong to its time.
        if sample and not overdue and not self._stopping.is_set():
            self.latest, self._failure = sample, ""
            self._setup.samples.put(sample)
            if not self._setup.wanted(self.uuid):  # Or each of a node's sidecars would poll all its GPUs at full rate.
                self._retry_s = started_s + UNWANTED_EVERY_S

    def check_hung(self) -> bool:
        """Whether the reading under way is overdue. The first to notice reports it."""
        with self._lock:
            since_s = self._busy_since_s
            if not self._hung and since_s is not None and time.monotonic() - since_s > self._setup.hung_after_s:
                self._hung = True
                self._report(self.uuid, "hung")
            return self._hung

    def problem(self) -> str:
        """Why it has no readings, or ""."""
        return notes.hung(self.index, self.uuid) if self.check_hung() else self._failure

    def gaps(self) -> dict[str, str]:
        reader, listener = self._reader, self._listener
        gaps = reader.gaps.copy() if reader else {}
        if listener and listener.gap:
            gaps["Xid errors"] = listener.gap
        return gaps

    def settled(self) -> bool:
        """It has failed, or it has a reading and knows whether its errors can be heard."""
        return bool(self._failure or (self.latest and self._listener and self._listener.gap is not None))

    def _open(self) -> DeviceReader:
        device = NvmlDevice(self.index, self._driver_version)
        self.uuid = device.uuid
        listener = self._listener = EventListener(device.handle, partial(self._report, device.uuid))
        listen = partial(listener.run, lambda: self._listener is listener and not self._stopping.is_set())
        threading.Thread(target=listen, name=f"laggard-gpu{self.index}-events", daemon=True).start()
        self._reader = DeviceReader(device)
        return self._reader

    def _fail(self, error: Exception) -> None:
        self._reader = None  # A reset GPU needs a new handle.
        failure = notes.lost(self.index, self.uuid) if nvml.is_lost(error) else notes.unopened(self.index, error)
        if nvml.is_lost(error) and failure != self._failure:
            self._report(self.uuid, "lost")
        self._failure, self._retry_s = failure, time.monotonic() + RETRY_S

    def _report(self, uuid: str, kind: str, code: int | None = None) -> None:
        if uuid and not self._stopping.is_set():
            self._setup.events.put(GpuEvent(self._setup.clock(), uuid, kind, self._setup.host, code))
