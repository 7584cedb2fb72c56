"""Saves NVML's answers as it gives them, errors and value types included, to correct the stand-in from."""

import ctypes
import json
import threading
import time
from pathlib import Path

import pynvml
from results import Verdict

CALLS = [
    ("UUID",),
    ("Name",),
    ("ClockInfo", pynvml.NVML_CLOCK_SM),
    ("ClockInfo", pynvml.NVML_CLOCK_MEM),
    ("MaxClockInfo", pynvml.NVML_CLOCK_SM),
    ("Temperature", pynvml.NVML_TEMPERATURE_GPU),
    ("TemperatureV", pynvml.NVML_TEMPERATURE_GPU),
    ("PowerUsage",),
    ("EnforcedPowerLimit",),
    ("UtilizationRates",),
    ("MemoryInfo",),
    ("MemoryInfo", pynvml.nvmlMemory_v2),
    ("CurrentClocksEventReasons",),
    ("TotalEccErrors", pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, pynvml.NVML_VOLATILE_ECC),
    ("TotalEccErrors", pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC),
    ("ComputeRunningProcesses_v3",),
    ("MigMode",),
    ("SupportedEventTypes",),
    # Both sets of ids for the thermal counters, to show which one this driver uses.
    ("FieldValues", [74, 75, 76, 82, 186, 251, 252, 253, 269, 270, 271]),
]


def save_nvml(folder: Path, timeout_s: float) -> Verdict:
    calls: list[dict] = []
    reader = threading.Thread(target=_read_all, args=(calls,), daemon=True)
    reader.start()
    reader.join(timeout_s)
    finished = not reader.is_alive()
    path = folder / "nvml.json"
    path.write_text(json.dumps(list(calls), indent=1) + "\n")
    return finished, f"{len(calls)} calls saved in {path}" + ("" if finished else "; the next one did not return")


def _read_all(calls: list[dict]) -> None:
    def call(gpu, name, *args, handle=None):
        entry = {"gpu": gpu, "call": name, "args": args}
        value, began_ns = None, time.perf_counter_ns()
        try:
            value = getattr(pynvml, name)(*([] if handle is None else [handle]), *args)
        except (pynvml.NVMLError, AttributeError) as error:
            entry["error"] = getattr(error, "value", "not in this binding")
        calls.append(entry | {"took_ns": time.perf_counter_ns() - began_ns, "value": _plain(value)})
        return value

    call(None, "nvmlSystemGetDriverVersion")
    for gpu in range(call(None, "nvmlDeviceGetCount") or 0):
        if handle := call(gpu, "nvmlDeviceGetHandleByIndex", gpu):
            for name, *args in CALLS:
                call(gpu, f"nvmlDeviceGet{name}", *args, handle=handle)


def _plain(value):
    if isinstance(value, ctypes.Union):
        return value.ullVal  # All 64 bits, whatever the value's type.
    if isinstance(value, ctypes.Structure):
        return {name: _plain(getattr(value, name)) for name, _ in value._fields_}
    if isinstance(value, pynvml.nvmlFriendlyObject):
        return vars(value)
    if isinstance(value, list | ctypes.Array):
        return [_plain(item) for item in value]
    return value if isinstance(value, int | str) else None
