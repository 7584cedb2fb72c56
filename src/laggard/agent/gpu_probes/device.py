"""One GPU's handle."""

import contextlib

import pynvml

from laggard.agent.gpu_probes import fields, nvml


class NvmlDevice:
    def __init__(self, index: int, driver_version: str) -> None:
        self.handle: nvml.Handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        self.uuid: str = pynvml.nvmlDeviceGetUUID(self.handle)
        self.throttle_counter_ids = fields.throttle_counter_ids(driver_version)

    def mig_handles(self) -> list[nvml.Handle]:
        """Its MIG devices. They can be made and destroyed at any time, so they are never cached."""
        if not nvml.either(lambda: pynvml.nvmlDeviceGetMigMode(self.handle)[0], lambda: 0):
            return []
        handles = []
        for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(self.handle)):
            # An empty slot, or another container's.
            with contextlib.suppress(pynvml.NVMLError_NotFound, pynvml.NVMLError_NoPermission):
                handles.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(self.handle, slot))
        return handles
