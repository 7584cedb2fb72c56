"""What dcgm-exporter calls each reading of a GPU, and in which unit."""

from collections.abc import Mapping
from typing import Any

from prometheus_client.samples import Sample

from laggard.records.groups import grouped
from laggard.records.rows import MAX_LABEL_CHARS, GpuSample

_MIB = 1 << 20
_PREFIX = "DCGM_FI_"
# Each field's names, with the factor to the field's unit. Version 4.9 renamed many and changed their units.
_READINGS: dict[str, dict[str, float]] = {
    "sm_clock_mhz": {"DEV_SM_CLOCK": 1, "DEV_SM_CLOCK_HERTZ": 1e-6},
    "max_sm_clock_mhz": {"DEV_MAX_SM_CLOCK": 1, "DEV_SM_MAX_CLOCK_HERTZ": 1e-6},
    "memory_clock_mhz": {"DEV_MEM_CLOCK": 1, "DEV_MEMORY_CLOCK_HERTZ": 1e-6},
    "temperature_c": {"DEV_GPU_TEMP": 1, "DEV_GPU_TEMP_CELSIUS": 1},
    "memory_temperature_c": {"DEV_MEMORY_TEMP": 1, "DEV_MEMORY_TEMP_CELSIUS": 1},
    "power_w": {"DEV_POWER_USAGE": 1, "DEV_BOARD_POWER_WATTS": 1},
    "power_limit_w": {
        "DEV_ENFORCED_POWER_LIMIT": 1,
        "DEV_BOARD_POWER_LIMIT_ENFORCED_WATTS": 1,
        "DEV_POWER_MGMT_LIMIT": 1,
        "DEV_BOARD_POWER_LIMIT_REQUESTED_WATTS": 1,
    },
    "utilization_percent": {"DEV_GPU_UTIL": 1, "DEV_GPU_UTIL_RATIO": 100},
    "memory_utilization_percent": {"DEV_MEM_COPY_UTIL": 1, "DEV_MEMORY_UTIL_RATIO": 100},
    "memory_used_bytes": {"DEV_FB_USED": _MIB, "DEV_FB_USED_BYTES": 1},
    "memory_total_bytes": {"DEV_FB_TOTAL": _MIB, "DEV_FB_CAPACITY_BYTES": 1},
    "memory_free_bytes": {"DEV_FB_FREE": _MIB, "DEV_FB_FREE_BYTES": 1},
    "memory_reserved_bytes": {"DEV_FB_RESERVED": _MIB, "DEV_FB_RESERVED_BYTES": 1},
    "throttle_mask": {"DEV_CLOCKS_EVENT_REASONS": 1, "DEV_CLOCK_THROTTLE_REASONS": 1},
    "power_cap_ns_total": {
        "DEV_CLOCKS_EVENT_REASON_SW_POWER_CAP_NS": 1,
        "DEV_POWER_VIOLATION": 1,
        "DEV_GPU_POWER_THROTTLE_SECONDS_TOTAL": 1e9,
    },
    "sync_boost_ns_total": {
        "DEV_CLOCKS_EVENT_REASON_SYNC_BOOST_NS": 1,
        "DEV_SYNC_BOOST_VIOLATION": 1,
        "DEV_GPU_SYNC_BOOST_THROTTLE_SECONDS_TOTAL": 1e9,
    },
    "sw_thermal_ns_total": {
        "DEV_CLOCKS_EVENT_REASON_SW_THERM_SLOWDOWN_NS": 1,
        "DEV_THERMAL_VIOLATION": 1,
        "DEV_GPU_THERMAL_THROTTLE_SECONDS_TOTAL": 1e9,
    },
    "hw_thermal_ns_total": {"DEV_CLOCKS_EVENT_REASON_HW_THERM_SLOWDOWN_NS": 1},
    "power_brake_ns_total": {"DEV_CLOCKS_EVENT_REASON_HW_POWER_BRAKE_SLOWDOWN_NS": 1},
    "ecc_corrected_total": {"DEV_ECC_SBE_VOL_TOTAL": 1},
    "ecc_uncorrected_total": {"DEV_ECC_DBE_VOL_TOTAL": 1},
    "last_xid": {"DEV_XID_ERRORS": 1, "DEV_XID_ERROR": 1},
}
NAMES = {_PREFIX + name for names in _READINGS.values() for name in names}
# DCGM says "no value" with the 16 numbers from each of these, and with the top of the 64-bit range.
_BLANKS = (0x7FFFFFF0, 2**47)
_MAX_VALUE = 1e18
_WHOLE_GPU = ""


def gpus(series: Mapping[str, list[Sample]], t_ns: int) -> tuple[list[GpuSample], dict[str, int]]:
    """A row for each physical GPU, and the last Xid of each."""
    known = [sample for name, samples in series.items() if name in NAMES for sample in samples]
    by_gpu = grouped(known, lambda sample: _label(sample, "UUID", "uuid"))
    by_gpu.pop("", None)
    rows, last_xids = [], {}
    for uuid, samples in by_gpu.items():
        values: dict[str, Any] = {field: _reading(field, samples) for field in _READINGS}
        last_xids[uuid] = values.pop("last_xid") or 0
        memory = [values["memory_used_bytes"], values.pop("memory_free_bytes"), values.pop("memory_reserved_bytes")]
        if values["memory_total_bytes"] is None and None not in memory:
            values["memory_total_bytes"] = sum(memory)
        # A temperature of 0 is how a GPU without that sensor answers.
        values["memory_temperature_c"] = values["memory_temperature_c"] or None
        host, name = _label(samples[0], "Hostname", "hostname"), _label(samples[0], "modelName")
        number = _label(samples[0], "gpu")
        index = int(number) if number.isdecimal() and len(number) < 6 else None
        rows.append(GpuSample(t_ns, uuid, host, name, index, **values))
    return rows, last_xids


def _reading(field: str, samples: list[Sample]) -> float | None:
    for name, factor in _READINGS[field].items():
        # A GPU that pods share is listed once for each pod, and under MIG once for each instance.
        listed = [sample for sample in samples if sample.name == _PREFIX + name]
        # Beside a series for the device itself, each pod's holds only that pod's share.
        listed = [sample for sample in listed if "pod_uid" not in sample.labels] or listed
        by_instance = {
            sample.labels.get("GPU_I_ID", _WHOLE_GPU): sample.value * factor
            for sample in listed
            if _is_measured(sample.value, factor)
        }
        if (value := _of_whole_gpu(field, by_instance)) is not None and value <= _MAX_VALUE:
            return float(value) if field.endswith("_w") else round(value)
    return None


def _of_whole_gpu(field: str, by_instance: dict[str, float]) -> float | None:
    if not by_instance or _WHOLE_GPU in by_instance:
        return by_instance.get(_WHOLE_GPU)
    if field == "memory_used_bytes":
        return sum(by_instance.values())
    # Instances need not fill the GPU, so their sizes do not tell its size. The rest are the GPU's own, repeated.
    return None if field.endswith("_bytes") else max(by_instance.values())


def _is_measured(value: float, factor: float) -> bool:
    return 0 <= value <= _MAX_VALUE / factor and not any(blank <= value < blank + 16 for blank in _BLANKS)


def _label(sample: Sample, *names: str) -> str:
    return next((sample.labels[name] for name in names if name in sample.labels), "")[:MAX_LABEL_CHARS]
