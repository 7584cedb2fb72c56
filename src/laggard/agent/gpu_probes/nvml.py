"""What NVML's errors and numbers mean."""

from collections.abc import Callable
from typing import Any, TypeVar

import pynvml

T = TypeVar("T")
Handle = Any

# By number, since older bindings lack these names.
_ARGUMENT_VERSION_MISMATCH, _DEPRECATED, _GPU_NOT_FOUND = 25, 26, 28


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
