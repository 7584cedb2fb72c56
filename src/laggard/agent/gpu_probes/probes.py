"""The probes, and what runs them. Each returns fields of `GpuSample`: None if NVML has no value."""

from collections.abc import Callable
from typing import Any, NamedTuple

import pynvml

from laggard.agent.gpu_probes import notes, nvml
from laggard.agent.gpu_probes.nvml import NvmlDevice

Values = dict[str, Any]

# Support can come back, as when MIG is switched off.
RETRY_UNSUPPORTED_S = 10.0


def name(gpu: NvmlDevice) -> Values:
    return {"name": pynvml.nvmlDeviceGetName(gpu.handle)}


def sm_clock(gpu: NvmlDevice) -> Values:
    return {"sm_clock_mhz": nvml.uint32(pynvml.nvmlDeviceGetClockInfo(gpu.handle, pynvml.NVML_CLOCK_SM))}


def max_sm_clock(gpu: NvmlDevice) -> Values:
    return {"max_sm_clock_mhz": nvml.uint32(pynvml.nvmlDeviceGetMaxClockInfo(gpu.handle, pynvml.NVML_CLOCK_SM))}


def memory_clock(gpu: NvmlDevice) -> Values:
    return {"memory_clock_mhz": nvml.uint32(pynvml.nvmlDeviceGetClockInfo(gpu.handle, pynvml.NVML_CLOCK_MEM))}


def temperature(gpu: NvmlDevice) -> Values:
    celsius = nvml.either(
        lambda: pynvml.nvmlDeviceGetTemperatureV(gpu.handle, pynvml.NVML_TEMPERATURE_GPU),
        lambda: pynvml.nvmlDeviceGetTemperature(gpu.handle, pynvml.NVML_TEMPERATURE_GPU),
    )
    return {"temperature_c": nvml.uint32(celsius)}


def memory_temperature(gpu: NvmlDevice) -> Values:
    (celsius,) = nvml.read_fields(gpu.handle, nvml.MEMORY_TEMPERATURE_C)
    # Powered memory is never at 0 °C: that is a missing sensor.
    return {"memory_temperature_c": nvml.uint63(celsius) or None}


def power(gpu: NvmlDevice) -> Values:
    # PowerUsage is second choice: on most GPUs since Ampere it is a mean over a second.
    milliwatts = nvml.either(
        lambda: nvml.uint63(nvml.read_fields(gpu.handle, nvml.POWER_INSTANT_MW)[0]),
        lambda: nvml.uint32(pynvml.nvmlDeviceGetPowerUsage(gpu.handle)),
    )
    return {"power_w": _watts(milliwatts)}


def power_limit(gpu: NvmlDevice) -> Values:
    return {"power_limit_w": _watts(nvml.uint32(pynvml.nvmlDeviceGetEnforcedPowerLimit(gpu.handle)))}


def utilization(gpu: NvmlDevice) -> Values:
    rates = pynvml.nvmlDeviceGetUtilizationRates(gpu.handle)
    return {"utilization_percent": nvml.uint32(rates.gpu), "memory_utilization_percent": nvml.uint32(rates.memory)}


def memory(gpu: NvmlDevice) -> Values:
    # Version 1 counts the driver's reserve as used; nvidia-smi does not.
    info = nvml.either(
        lambda: pynvml.nvmlDeviceGetMemoryInfo(gpu.handle, pynvml.nvmlMemory_v2),
        lambda: pynvml.nvmlDeviceGetMemoryInfo(gpu.handle),
    )
    return {"memory_used_bytes": nvml.uint63(info.used), "memory_total_bytes": nvml.uint63(info.total)}


def throttle_mask(gpu: NvmlDevice) -> Values:
    mask = nvml.either(
        lambda: pynvml.nvmlDeviceGetCurrentClocksEventReasons(gpu.handle),
        lambda: pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu.handle),
    )
    return {"throttle_mask": nvml.uint63(mask)}


def throttle_counters(gpu: NvmlDevice) -> Values:
    ids = gpu.throttle_counter_ids
    values: Values = {"hw_thermal_ns_total": None, "power_brake_ns_total": None}  # Older drivers have no id for them.
    values.update(zip(ids, map(nvml.uint63, nvml.read_fields(gpu.handle, *ids.values())), strict=True))
    return values


def ecc(gpu: NvmlDevice) -> Values:
    def total(kind: int) -> int | None:
        return nvml.uint63(pynvml.nvmlDeviceGetTotalEccErrors(gpu.handle, kind, pynvml.NVML_VOLATILE_ECC))

    return {
        "ecc_corrected_total": total(pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
        "ecc_uncorrected_total": total(pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
    }


def processes(gpu: NvmlDevice) -> Values:
    # Under MIG the parent's list needs privilege, and the MIG devices' lists do not.
    handles = gpu.mig_handles() or [gpu.handle]
    return {"pids": list(dict.fromkeys(process.pid for handle in handles for process in _processes(handle)))}


def mig(gpu: NvmlDevice) -> Values:
    return {"mig_uuids": [pynvml.nvmlDeviceGetUUID(handle) for handle in gpu.mig_handles()]}


class Probe(NamedTuple):
    label: str  # Its name in a line about what cannot be seen.
    read: Callable[[NvmlDevice], Values]
    every_s: float = 0.0  # The samples in between repeat its last values.


PROBES = (
    Probe("SM clock", sm_clock),
    Probe("memory clock", memory_clock),
    Probe("temperature", temperature),
    Probe("power", power),
    Probe("utilisation", utilization),
    Probe("throttle reasons", throttle_mask),
    Probe("throttle counters", throttle_counters),
    Probe("memory", memory, every_s=1),
    Probe("power limit", power_limit, every_s=1),
    Probe("memory temperature", memory_temperature, every_s=1),
    Probe("ECC counts", ecc, every_s=1),
    Probe("processes", processes, every_s=1),
    Probe("MIG", mig, every_s=1),
    Probe("top SM clock", max_sm_clock, every_s=1),
    Probe("name", name, every_s=60),
)


def _watts(milliwatts: int | None) -> float | None:
    return None if milliwatts is None else milliwatts / 1000


def _processes(handle: nvml.Handle) -> Any:
    return nvml.either(
        lambda: pynvml.nvmlDeviceGetComputeRunningProcesses_v3(handle),
        lambda: pynvml.nvmlDeviceGetComputeRunningProcesses_v2(handle),
    )


class DeviceReader:
    """Runs one GPU's probes, each when it is due, and keeps one's failure from the others."""

    def __init__(self, device: NvmlDevice) -> None:
        self.gaps: dict[str, str] = {}  # What could not be read, and why. Other threads copy it.
        self._device = device
        self._due_s = dict.fromkeys(PROBES, 0.0)
        self._values: dict[str, Values] = {}  # By label: what each probe last gave.

    def read(self, now_s: float) -> Values:
        """The fields of one sample. Raises only if the GPU is lost."""
        for probe, due_s in self._due_s.items():
            if now_s >= due_s:
                self._due_s[probe] = now_s + self._run(probe)
        return {field: value for values in self._values.values() for field, value in values.items()}

    def _run(self, probe: Probe) -> float:
        """Returns the seconds until it is due again."""
        try:
            values = self._values[probe.label] = probe.read(self._device)
        except Exception as error:
            if nvml.is_lost(error):
                raise
            self._values[probe.label], self.gaps[probe.label] = {}, notes.reason(error)
            return RETRY_UNSUPPORTED_S if nvml.is_unsupported(error) else min(probe.every_s, 1.0)
        if missing := [*values.values()].count(None):
            self.gaps[probe.label] = notes.UNSUPPORTED if missing == len(values) else notes.PARTLY_SUPPORTED
        else:
            self.gaps.pop(probe.label, None)
        return probe.every_s
