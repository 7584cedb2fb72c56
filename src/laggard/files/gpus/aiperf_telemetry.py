"""Reads AIPerf's `gpu_telemetry_export.jsonl`: one record a reading of a GPU."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any

import msgspec

from laggard.files.file import File, Reader, Row
from laggard.files.json_values import first_keys, json_items
from laggard.files.label import label
from laggard.files.load_tools.results import Count, EpochNs, shaped, skipping
from laggard.records.rows import GpuSample
from laggard.runtime.codec import BadRow, checked

_Reading = Annotated[float, msgspec.Meta(ge=0, le=1e15)]
_GB = 10**9
_BLANK = 0x7FFFFFF0  # DCGM's placeholders for a missing reading begin here.
# Each field, with its factor and its names across versions and makers of GPU.
_READINGS = {
    "sm_clock_mhz": (1, "sm_clock_frequency"),
    "memory_clock_mhz": (1, "memory_clock_frequency"),
    "temperature_c": (1, "gpu_temperature nvidia_temperature amd_temperature"),
    "memory_temperature_c": (1, "memory_temperature"),
    "power_w": (1, "gpu_power_usage nvidia_power_usage amd_power"),
    "power_limit_w": (1, "power_management_limit"),
    "utilization_percent": (1, "gpu_utilization nvidia_gpu_utilization amd_gfx_activity"),
    "memory_utilization_percent": (
        1,
        "memory_copy_utilization mem_utilization nvidia_memory_utilization amd_umc_activity",
    ),
    "memory_used_bytes": (_GB, "gpu_memory_used nvidia_memory_used amd_memory_used"),
    "memory_total_bytes": (_GB, "gpu_memory_total"),
}


class _Record(msgspec.Struct):
    timestamp_ns: EpochNs
    gpu_uuid: str
    telemetry_data: dict[str, Any]
    gpu_index: Count | None = None
    gpu_model_name: object = None
    hostname: object = None


def _recognises(file: File) -> bool:
    return {"telemetry_data", "gpu_uuid"} <= first_keys(file).names


def _read(file: File) -> Iterator[Row]:
    for where, item in json_items(file):
        with skipping(file, where):
            record = shaped(item, _Record)
            about = {
                "t_ns": int(record.timestamp_ns),
                "uuid": label(record.gpu_uuid),
                "host": label(record.hostname),
                "name": label(record.gpu_model_name),
                "index": record.gpu_index,
            }
            yield checked(GpuSample, about | _readings(record.telemetry_data))


def _readings(data: dict[str, Any]) -> dict[str, Any]:
    numbers = {}
    for name, raw in data.items():
        with suppress(BadRow):
            numbers[name] = shaped(raw, _Reading)
    found: dict[str, Any] = {}
    for field, (factor, names) in _READINGS.items():
        value = next((numbers[name] for name in names.split() if name in numbers), _BLANK)
        # A GPU that lacks a temperature sensor reports 0.
        if value < _BLANK and (value or not field.endswith("_c")):
            found[field] = value if field.endswith("_w") else round(value * factor)
    # Under its older name, `power_violation`, the unit depends on a version that the file does not state.
    if (capped_us := numbers.get("nvidia_power_violation")) is not None:
        found["power_cap_ns_total"] = round(capped_us * 1000)
    return found


READER = Reader("AIPerf GPU telemetry", _recognises, _read)
