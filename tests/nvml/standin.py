"""Builds and steers a stand-in libnvidia-ml.so.1, which a child process loads through the real binding.

    gpus = StandIn(tmp_path, gpus=2)
    child = subprocess.Popen(command, env=os.environ | gpus.env)
    gpus.set(1, temperature_c=91, sm_clock_mhz=900, throttle_mask=0x20)

A change is seen by the child's next NVML call.
"""

import functools
import os
import subprocess
import tempfile
import time
import uuid
from pathlib import Path
from typing import NamedTuple

MIB = 2**20
NOT_AVAILABLE = 2**64 - 1


class Error(NamedTuple):
    """As a value: the call fails with this NVML code. None is short for Error(3), not supported."""

    code: int


class Mig(NamedTuple):
    uuid: str
    pids: tuple[int, ...] = ()


# A busy A100. Keys are the fields of GpuSample where it has one.
DEFAULTS = {
    "name": "NVIDIA A100-SXM4-80GB",
    "sm_clock_mhz": 1410,
    "max_sm_clock_mhz": 1410,
    "memory_clock_mhz": 1593,
    "temperature_c": 54,
    "memory_temperature_c": 61,
    "power_w": 287.5,
    "mean_power_w": 280.0,  # What PowerUsage says.
    "power_limit_w": 500.0,
    "utilization_percent": 93,
    "memory_utilization_percent": 37,
    "memory_used_bytes": 73728 * MIB,
    "memory_reserved_bytes": 869 * MIB,
    "memory_total_bytes": 81920 * MIB,
    "power_cap_ns_total": 0,
    "sync_boost_ns_total": 0,
    "sw_thermal_ns_total": 0,
    "hw_thermal_ns_total": 0,
    "power_brake_ns_total": 0,
    "throttle_mask": 0,  # While a bit is set, its counter grows.
    "ecc_corrected_total": 0,
    "ecc_uncorrected_total": 0,
    "pids": (),
    "mig": (),  # Up to 7 of Mig.
    "event_types": 0x1F,
    "lost": False,
    "hang": False,  # Each call about this GPU blocks until it is False again. Its events still arrive.
    "error": 0,  # Each call about this GPU fails with this code.
}
# `xid=79` raises that Xid; `ecc_corrected=True` and `ecc_uncorrected=True` raise those events.
EVENTS = {"ecc_corrected": 0x1, "ecc_uncorrected": 0x2, "xid": 0x8}

_SOURCE = Path(__file__).with_name("standin.c")
_DRIVER, _SLOTS, _MAX_GPUS, _MAX_TEXT = -1, 8, 16, 511
_THROTTLE_COUNTERS = {
    "power_cap_ns_total": 0x4,
    "sync_boost_ns_total": 0x10,
    "sw_thermal_ns_total": 0x20,
    "hw_thermal_ns_total": 0x40,
    "power_brake_ns_total": 0x80,
}


class StandIn:
    def __init__(self, folder, gpus=2, *, driver_version="595.84", without=()):
        """`without` names functions that the library will not export, as in an older driver."""
        folder = Path(folder).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        library = folder / "libnvidia-ml.so.1"
        library.unlink(missing_ok=True)  # Overwriting it would crash a process that has it loaded.
        library.write_bytes(_compiled(tuple(without)))
        self._state = folder / "nvml-state"
        self._state.write_text("")
        self._entries = {}
        self._lines = []
        search_path = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
        self.env = {"LD_LIBRARY_PATH": search_path, "NVML_STANDIN_STATE": str(self._state)}
        self.uuids = []
        self.set_driver(gpus=gpus, version=driver_version)

    def set(self, index, **values):
        """Changes one GPU. The keys are those of DEFAULTS and EVENTS, and `uuid`."""
        if not 0 <= index < len(self.uuids):
            raise IndexError(f"the stand-in has no GPU {index}")
        if unknown := values.keys() - DEFAULTS.keys() - EVENTS.keys() - {"uuid"}:
            raise KeyError(f"the stand-in has no {sorted(unknown)}")
        for key, value in values.items():
            self._set(index * _SLOTS, key, value)
        self.uuids[index] = values.get("uuid") or self.uuids[index]
        self._flush()

    def set_driver(self, *, gpus=None, version=None, error=None, hang=None):
        """`error` (an NVML code, 0 for none) and `hang` apply to nvmlInit and the calls about no one GPU."""
        if gpus is not None:
            if not 0 <= gpus <= _MAX_GPUS:
                raise ValueError(f"the stand-in has 0 to {_MAX_GPUS} GPUs")
            del self.uuids[gpus:]
            for index in range(len(self.uuids), gpus):
                self.uuids.append(f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, f'stand-in {index}')}")
                self.set(index, uuid=self.uuids[index], **DEFAULTS)
        for key, value in {"gpus": gpus, "version": version, "error": error, "hang": hang}.items():
            if value is not None:
                self._put(_DRIVER, key, value)
        self._flush()

    def _set(self, device, key, value):
        failing = value is None or isinstance(value, Error)
        if key in EVENTS:
            self._put(device, "event", f"{EVENTS[key]}:{value if key == 'xid' else 0}")
        elif key.endswith("_w"):
            self._put(device, key.removesuffix("_w") + "_mw", value if failing else round(value * 1000))
        elif key == "mig":
            for slot, mig in enumerate(() if failing else value[: _SLOTS - 1], start=1):
                for field, item in mig._asdict().items():
                    self._set(device + slot, field, item)
            self._put(device, "mig_count", value if failing else len(value[: _SLOTS - 1]))
        elif key == "pids" and not failing:
            self._put(device, key, "".join(f"{pid}," for pid in value) or "-")
        elif key == "throttle_mask" and not failing:
            self._put(device, key, value)
            for counter, bit in _THROTTLE_COUNTERS.items():
                if (total := self._now(device, counter)) is not None:
                    self._put(device, counter, total, per_s=1e9 if value & bit else 0)
        elif key in _THROTTLE_COUNTERS and not failing:
            running = (self._now(device, "throttle_mask") or 0) & _THROTTLE_COUNTERS[key]
            self._put(device, key, value, per_s=1e9 if running else 0)
        else:
            self._put(device, key, value)

    def _now(self, device, key):
        """Where a counter stands, so that a change of its rate leaves no jump."""
        value, per_s, since_ns = self._entries.get((device, key), (None, 0, 0))
        return value + int(per_s * (time.monotonic_ns() - since_ns) / 1e9) if isinstance(value, int) else None

    def _put(self, device, key, value, per_s=0):
        value = Error(3) if value is None else value
        value = value if isinstance(value, str | Error) else round(value)
        text = f"!{value.code}" if isinstance(value, Error) else str(value).replace(" ", "~")
        if not 0 < len(text) <= _MAX_TEXT:
            raise ValueError(f"{key} must take 1 to {_MAX_TEXT} characters")
        since_ns = time.monotonic_ns()
        self._entries[device, key] = (value, per_s, since_ns)
        self._lines.append(f"{device} {key} {text} {per_s} {since_ns}\n")

    def _flush(self):
        with self._state.open("ab", buffering=0) as state:
            state.write("".join(self._lines).encode())
        self._lines.clear()


@functools.cache
def _compiled(without):
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "library"
        renames = [f"-D{name}=absent_{name}" for name in without]
        subprocess.run(["cc", "-shared", "-fPIC", "-pthread", "-Wall", *renames, "-o", library, _SOURCE], check=True)
        return library.read_bytes()
