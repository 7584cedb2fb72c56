"""One GPU's handle, and what its probes remember between readings."""

import pynvml

from laggard.agent.gpu_probes import fields, nvml
from laggard.agent.gpu_probes.rates import Rate


class NvmlDevice:
    def __init__(self, index: int, driver_version: str) -> None:
        self.index = index
        self.handle: nvml.Handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        self.uuid: str = pynvml.nvmlDeviceGetUUID(self.handle)
        self.throttle_counter_ids = fields.throttle_counter_ids(driver_version)
        self.pcie = {name: Rate(1, may_be_narrow=True) for name in ("pcie_tx_bytes_per_s", "pcie_rx_bytes_per_s")}
        self.nvlink = {name: Rate(1024) for name in ("nvlink_tx_bytes_per_s", "nvlink_rx_bytes_per_s")}

    def mig_handles(self) -> list[nvml.Handle]:
        """Its MIG devices. They can be made and destroyed at any time, so they are never cached."""
        if not nvml.either(lambda: pynvml.nvmlDeviceGetMigMode(self.handle)[0], lambda: 0):
            return []
        handles = []
        for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(self.handle)):
            try:
                handles.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(self.handle, slot))
            except pynvml.NVMLError as error:
                # An empty slot, or another container's.
                if nvml.code_of(error) not in (nvml.NOT_FOUND, nvml.NO_PERMISSION):
                    raise
        return handles
