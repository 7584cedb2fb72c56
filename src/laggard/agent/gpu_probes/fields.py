"""NVML's numbered fields: which ids a driver uses, and how to read them."""

import ctypes
import functools
import re
import struct
from typing import Any

import pynvml

from laggard.agent.gpu_probes import nvml

POWER_CAP_NS = 74
THERMAL_POLICY_NS = 75
SYNC_BOOST_NS = 76
MEMORY_TEMPERATURE_C = 82
POWER_INSTANT_MW = 186

# nvmlFieldValue_t: id, scope, two times that are skipped, value type, result, value.
_FIELD = struct.Struct("=II16xIIQ")
_DOUBLE = 0
# By value type: the bits that hold the value, and the least that is negative or means "not available".
_INTEGERS = {
    1: (2**32 - 1, 2**32 - 1),
    2: (2**64 - 1, 2**64 - 1),
    3: (2**64 - 1, 2**64 - 1),
    4: (2**64 - 1, 2**63),
    5: (2**32 - 1, 2**31),
    6: (2**16 - 1, 2**16 - 1),
}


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


def read_fields(handle: nvml.Handle, *ids: int) -> list[int | None]:
    """One call for all the ids. Raises only if the GPU is lost or all of them fail."""
    # The binding's wrapper builds and reads each struct in Python, which costs more than all the other probes.
    array, request = _field_request(ids)
    reply = array.from_buffer_copy(request)
    if code := pynvml._nvmlGetFunctionPointer("nvmlDeviceGetFieldValues")(handle, len(ids), reply):
        raise pynvml.NVMLError(code)
    results = [(code, value_type, bits) for _, _, value_type, code, bits in _FIELD.iter_unpack(reply)]
    failures = [code for code, _, _ in results if code]
    if pynvml.NVML_ERROR_GPU_IS_LOST in failures:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
    if len(failures) == len(ids):
        # To a driver, an id that is newer than itself may be an invalid argument.
        unknown_id = failures[0] == pynvml.NVML_ERROR_INVALID_ARGUMENT
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED if unknown_id else failures[0])
    return [None if code else decode_field(value_type, bits) for code, value_type, bits in results]


def decode_field(value_type: int, bits: int) -> int | None:
    """The value in the 64 bits of an nvmlValue_t."""
    if value_type == _DOUBLE:
        return nvml.uint63(struct.unpack("=d", struct.pack("=Q", bits))[0])
    mask, invalid = _INTEGERS.get(value_type, (0, 0))
    return bits & mask if bits & mask < invalid else None


@functools.cache
def _field_request(ids: tuple[int, ...]) -> tuple[Any, bytes]:
    request = b"".join(_FIELD.pack(field_id, 0, 0, 0, 0) for field_id in ids)
    return ctypes.c_uint64 * (len(request) // 8), request
