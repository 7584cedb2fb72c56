"""NVML's errors, numbers and numbered fields, and one GPU's handle."""

import contextlib
import ctypes
import functools
import re
import struct
from collections.abc import Callable
from typing import Any, TypeVar

import pynvml

T = TypeVar("T")
Handle = Any

# By number, since older bindings lack these names.
_ARGUMENT_VERSION_MISMATCH, _DEPRECATED, _GPU_NOT_FOUND = 25, 26, 28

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


def code_of(error: Exception) -> int | None:
    return int(error.value) if isinstance(error, pynvml.NVMLError) else None


def is_lost(error: Exception) -> bool:
    return code_of(error) in (pynvml.NVML_ERROR_GPU_IS_LOST, _GPU_NOT_FOUND)


def is_unsupported(error: Exception) -> bool:
    """The GPU, the driver or the binding (an AttributeError) does not have this call."""
    missing = AttributeError, pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound
    return isinstance(error, missing) or code_of(error) in (_ARGUMENT_VERSION_MISMATCH, _DEPRECATED)


def either(new: Callable[[], T], old: Callable[[], T]) -> T:
    """Drivers lack a call's new form, or have dropped its old one."""
    try:
        return new()
    except Exception as error:
        if not is_unsupported(error):
            raise
    return old()


def uint32(value: int) -> int | None:
    """NVML says "not available" with all bits set."""
    return value if 0 <= value < 2**32 - 1 else None


def uint63(value: float | None) -> int | None:
    """What fits the store's Int64, which the 64-bit "not available" does not."""
    return int(value) if value is not None and 0 <= value < 2**63 else None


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


def read_fields(handle: Handle, *ids: int) -> list[int | None]:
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
        return uint63(struct.unpack("=d", struct.pack("=Q", bits))[0])
    mask, invalid = _INTEGERS.get(value_type, (0, 0))
    return bits & mask if bits & mask < invalid else None


@functools.cache
def _field_request(ids: tuple[int, ...]) -> tuple[Any, bytes]:
    request = b"".join(_FIELD.pack(field_id, 0, 0, 0, 0) for field_id in ids)
    return ctypes.c_uint64 * (len(request) // 8), request


class NvmlDevice:
    def __init__(self, index: int, driver_version: str) -> None:
        self.handle: Handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        self.uuid: str = pynvml.nvmlDeviceGetUUID(self.handle)
        self.throttle_counter_ids = throttle_counter_ids(driver_version)

    def mig_handles(self) -> list[Handle]:
        """Its MIG devices. They can be made and destroyed at any time, so they are never cached."""
        if not either(lambda: pynvml.nvmlDeviceGetMigMode(self.handle)[0], lambda: 0):
            return []
        handles = []
        for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(self.handle)):
            # An empty slot, or another container's.
            with contextlib.suppress(pynvml.NVMLError_NotFound, pynvml.NVMLError_NoPermission):
                handles.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(self.handle, slot))
        return handles
