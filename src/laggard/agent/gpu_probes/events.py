"""Waits for one GPU's Xid and ECC errors."""

import contextlib
import threading
import time
from collections.abc import Callable

import pynvml

from laggard.agent.gpu_probes import notes, nvml

KINDS = {0x1: "ecc_corrected", 0x2: "ecc_uncorrected", 0x8: "xid"}
XID = 0x8
WAIT_MS = 1000
RETRY_S = 1.0
# A storm of one error must not push a different one out of the buffer.
REPEAT_S = 1.0


class EventListener:
    """Needs a thread of its own: the Xid that explains a hang arrives while the sampling thread is stuck."""

    def __init__(self, handle: nvml.Handle, report: Callable[[str, int | None], None]) -> None:
        self.gap = ""  # Why Xid errors cannot be seen.
        self.tried = False
        self._handle = handle
        self._report = report
        self._reported_s: dict[tuple[str, int | None], float] = {}

    def run(self, done: threading.Event) -> None:
        while not done.is_set():
            try:
                self._listen(done)
            except Exception as error:
                self.gap, self.tried = notes.reason(error), True
                if nvml.is_unsupported(error):
                    return
                done.wait(RETRY_S)

    def _listen(self, done: threading.Event) -> None:
        # One unsupported bit would void the whole registration.
        wanted = pynvml.nvmlDeviceGetSupportedEventTypes(self._handle) & sum(KINDS)
        if not wanted:
            raise pynvml.NVMLError(nvml.NOT_SUPPORTED)
        event_set = pynvml.nvmlEventSetCreate()
        try:
            pynvml.nvmlDeviceRegisterEvents(self._handle, wanted, event_set)
            self.gap, self.tried = "" if wanted & XID else notes.UNSUPPORTED, True
            while not done.is_set():
                try:
                    event = pynvml.nvmlEventSetWait_v2(event_set, WAIT_MS)
                except pynvml.NVMLError_Timeout:
                    continue
                if kind := KINDS.get(event.eventType):
                    self._heard(kind, nvml.uint63(event.eventData) if kind == "xid" else None)
        finally:
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlEventSetFree(event_set)

    def _heard(self, kind: str, code: int | None) -> None:
        now_s = time.monotonic()
        if now_s - self._reported_s.get((kind, code), -REPEAT_S) >= REPEAT_S:
            self._reported_s[kind, code] = now_s
            self._report(kind, code)
