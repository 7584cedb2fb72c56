"""The sentences that say what cannot be seen, and what to do about it."""

from collections import defaultdict

import pynvml

from laggard.agent.gpu_probes import nvml

MAX_CHARS = 250

UNSUPPORTED = "unsupported"
PARTLY_SUPPORTED = "partly supported"
NO_PERMISSION = "no permission"

NO_GPUS = "No GPU readings: the NVIDIA driver lists no GPU. In a container, set NVIDIA_VISIBLE_DEVICES."
START_HUNG = "No GPU readings: NVML is not answering at start-up. See if nvidia-smi hangs too, and look in dmesg."

_GAP_HEADINGS = {
    UNSUPPORTED: "Not offered by this GPU or driver: ",
    NO_PERMISSION: "GPU readings that need more privilege (run the agent as root): ",
}
_START_FAILURES = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "no NVIDIA driver was found (libnvidia-ml.so.1). On a GPU machine, "
    "install the driver; in a container, set NVIDIA_DRIVER_CAPABILITIES=utility and NVIDIA_VISIBLE_DEVICES.",
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "the NVIDIA driver is not loaded. Load it with `modprobe nvidia`.",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "the NVIDIA library and kernel module differ in version. "
    "Reload the module or reboot.",
    pynvml.NVML_ERROR_NO_PERMISSION: "this user may not use the NVIDIA driver. Give it access to /dev/nvidia*.",
}


def reason(error: Exception) -> str:
    if nvml.is_unsupported(error):
        return UNSUPPORTED
    return NO_PERMISSION if isinstance(error, pynvml.NVMLError_NoPermission) else _error(error)


def start_failed(error: Exception) -> str:
    known = _START_FAILURES.get(nvml.code_of(error) or 0)
    return "No GPU readings: " + (known or f"NVML did not start ({_error(error)}). See if nvidia-smi works.")


def lost(index: int, uuid: str) -> str:
    return f"{_gpu(index, uuid)} is lost, so it has no readings. Look for an Xid in dmesg, then reset it or reboot."


def hung(index: int, uuid: str) -> str:
    return (
        f"NVML is not answering for {_gpu(index, uuid)}, so it has no readings. "
        "See if nvidia-smi hangs too, and look for an Xid in dmesg."
    )


def unopened(index: int, error: Exception) -> str:
    if isinstance(error, pynvml.NVMLError_NoPermission):
        return f"GPU {index} has no readings: this user may not open it. Give it access to /dev/nvidia*."
    return f"GPU {index} has no readings: NVML cannot open it ({_error(error)}). See if nvidia-smi lists it."


def unfinished(timeout_s: float) -> str:
    return f"NVML had not read every GPU after {timeout_s:g} s. If nvidia-smi is slow too, run `nvidia-smi -pm 1`."


def gaps(by_gpu: dict[int, dict[str, str]]) -> list[str]:
    """One line for each reason, however many GPUs and probes share it."""
    groups: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, reasons in by_gpu.items():
        for label, why in reasons.items():
            if why == PARTLY_SUPPORTED:
                label, why = f"some {label}", UNSUPPORTED
            groups[why][label].append(index)
    lines = []
    for why, labels in groups.items():
        start = _GAP_HEADINGS.get(why, f"GPU readings that fail ({why}; see nvidia-smi -q and dmesg): ")
        parts = [
            label if len(indexes) == len(by_gpu) else f"{label} (GPU {','.join(map(str, indexes))})"
            for label, indexes in labels.items()
        ]
        lines.append(_listing(start, parts))
    return lines


def _listing(start: str, parts: list[str]) -> str:
    for shown in range(len(parts), 0, -1):
        rest = f" and {len(parts) - shown} more" if shown < len(parts) else ""
        line = f"{start}{', '.join(parts[:shown])}{rest}."
        if len(line) <= MAX_CHARS:
            break
    return line[:MAX_CHARS]


def _gpu(index: int, uuid: str) -> str:
    return f"GPU {index} ({uuid})" if uuid else f"GPU {index}"


def _error(error: Exception) -> str:
    # Not str(error): for a code that the binding does not know, that calls the driver.
    code = nvml.code_of(error)
    return type(error).__name__ if code is None else f"NVML error {code}"
