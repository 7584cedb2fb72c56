"""Waits for one GPU's Xid and ECC errors."""

import contextlib
import time
from collections.abc import Callable

import pynvml

from laggard.agent.gpu_probes import notes, nvml

XID = 0x8
EVENT_KINDS = {0x1: "ecc_corrected", 0x2: "ecc_uncorrected", XID: "xid"}
WAIT_MS = 1000
LISTEN_AGAIN_S = 1.0
# A storm of one error must not push a different one out of the buffer.
REPEAT_S = 1.0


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
