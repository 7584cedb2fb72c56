"""NVML's numbered fields: which ids a driver uses, and how to read them."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import pynvml

from laggard.gpu_probes import nvml

POWER_CAP_NS = 74
THERMAL_POLICY_NS = 75
SYNC_BOOST_NS = 76
MEMORY_TEMPERATURE_C = 82
NVLINK_TX_KIB = 138
NVLINK_RX_KIB = 139
POWER_INSTANT_MW = 186
PCIE_TX_BYTES = 197
PCIE_RX_BYTES = 198
ALL_LINKS = 0xFFFFFFFF

# By valueType: the union's member and its width.
_MEMBERS = {
    0: ("dVal", 64),
    1: ("uiVal", 32),
    2: ("ulVal", 64),
    3: ("ullVal", 64),
    4: ("sllVal", 64),
    5: ("siVal", 32),
    6: ("usVal", 16),
}


class Field(NamedTuple):
    value: int
    bits: int


def throttle_counter_ids(driver_version: str) -> dict[str, int]:
    """The id of each throttle counter. A wrong id reads a power-smoothing setting and reports no error."""
    ids = {"power_cap_ns_total": POWER_CAP_NS, "sync_boost_ns_total": SYNC_BOOST_NS}
    version = tuple(int(part) for part in re.findall(r"\d+", driver_version)[:2])
    if version >= (580, 82):
        first = 269
    elif (575, 51) <= version <= (580, 65):
        first = 251
    else:  # Older, or between two releases whose ids are known.
        return ids | {"sw_thermal_ns_total": THERMAL_POLICY_NS}
    return ids | {"sw_thermal_ns_total": first, "hw_thermal_ns_total": first + 1, "power_brake_ns_total": first + 2}


def read(handle: nvml.Handle, ids: Sequence[int | tuple[int, int]]) -> list[Field | None]:
    """One call for all the ids, each alone or with its scope. Raises only if the GPU is lost or all of them fail."""
    found: list[Field | None] = []
    failures = []
    for field in pynvml.nvmlDeviceGetFieldValues(handle, ids):
        if code := field.nvmlReturn:
            failures.append(code)
            found.append(None)
        else:
            found.append(_decode(field.valueType, field.value))
    if nvml.GPU_IS_LOST in failures:
        raise pynvml.NVMLError(nvml.GPU_IS_LOST)
    if len(failures) == len(ids):
        # A driver calls an id that is newer than itself an invalid argument.
        unknown_id = failures[0] == pynvml.NVML_ERROR_INVALID_ARGUMENT
        raise pynvml.NVMLError(nvml.NOT_SUPPORTED if unknown_id else failures[0])
    return found


def number(field: Field | None) -> int | None:
    return None if field is None else nvml.uint63(field.value)


def _decode(value_type: int, union: object) -> Field | None:
    if value_type not in _MEMBERS:
        return None
    member, bits = _MEMBERS[value_type]
    value = getattr(union, member)
    return Field(int(value), bits) if math.isfinite(value) and 0 <= value < 2**bits - 1 else None
