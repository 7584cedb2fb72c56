"""What NVML's errors and numbers mean."""

from collections.abc import Callable
from typing import Any, TypeVar

import pynvml

T = TypeVar("T")
Handle = Any

# By number, since older bindings lack some of the names.
NOT_SUPPORTED = 3
NO_PERMISSION = 4
NOT_FOUND = 6
DRIVER_NOT_LOADED = 9
LIBRARY_NOT_FOUND = 12
FUNCTION_NOT_FOUND = 13
GPU_IS_LOST = 15
LIBRARY_MISMATCH = 18
ARGUMENT_VERSION_MISMATCH = 25
DEPRECATED = 26
GPU_NOT_FOUND = 28


def code_of(error: Exception) -> int | None:
    return int(error.value) if isinstance(error, pynvml.NVMLError) else None


def is_lost(error: Exception) -> bool:
    return code_of(error) in (GPU_IS_LOST, GPU_NOT_FOUND)


def is_unsupported(error: Exception) -> bool:
    """The GPU, the driver or the binding (an AttributeError) does not have this call."""
    codes = (NOT_SUPPORTED, FUNCTION_NOT_FOUND, ARGUMENT_VERSION_MISMATCH, DEPRECATED)
    return isinstance(error, AttributeError) or code_of(error) in codes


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
