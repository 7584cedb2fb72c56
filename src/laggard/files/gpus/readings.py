"""nvidia-smi's readings, in the units of GpuSample."""

import re
from collections.abc import Callable
from typing import NamedTuple

from laggard.files.tables.fields import NS_IN, unit_of
from laggard.files.tables.numbers import ToFloat, with_point
from laggard.records.throttle import BITS

NO_TIME = "It has no times, so its readings were put at the time when it was saved."


class Quantity(NamedTuple):
    scales: dict[str, float]  # By unit. The first is the one that nvidia-smi prints.
    most: float
    convert: Callable[[float], float] = round


_MHZ = Quantity({"mhz": 1}, 30_000)
_CELSIUS = Quantity({"c": 1}, 200)
_WATTS = Quantity({"w": 1, "mw": 0.001}, 10_000, float)
_PERCENT = Quantity({"%": 1}, 100)
_BYTES = Quantity({"mib": 1 << 20, "gib": 1 << 30, "kib": 1 << 10, "bytes": 1}, 1 << 44)
_COUNT = Quantity({"": 1}, 1 << 62)
_TIME = Quantity({"us": NS_IN["us"], **NS_IN}, 1 << 62)

# The throttle reasons that nvidia-smi calls otherwise, as patterns because XML and CSV abbreviate them differently.
_SPELLINGS = {
    "idle": "gpu_idle",
    "application_clocks": "applications?_clocks",
    "sw_thermal": "sw_therm",
    "hw_thermal": "hw_therm",
    "display": "display_clocks",
}
_COUNTERS = {
    "sw_power_cap": "power_cap_ns_total",
    **{reason: f"{reason}_ns_total" for reason in ("sync_boost", "sw_thermal", "hw_thermal", "power_brake")},
}
QUANTITIES = {
    **dict.fromkeys(("sm_clock_mhz", "max_sm_clock_mhz", "memory_clock_mhz"), _MHZ),
    **dict.fromkeys(("temperature_c", "memory_temperature_c"), _CELSIUS),
    **dict.fromkeys(("power_w", "power_limit_w"), _WATTS),
    **dict.fromkeys(("utilization_percent", "memory_utilization_percent"), _PERCENT),
    **dict.fromkeys(("memory_used_bytes", "memory_total_bytes"), _BYTES),
    **dict.fromkeys(("ecc_corrected_total", "ecc_uncorrected_total"), _COUNT),
    **dict.fromkeys(_COUNTERS.values(), _TIME),
}
_VALUE = re.compile(r"(.*\d)\s*(\D*)")
_NO_READING = re.compile(r"\[.*\]|n/a|not supported|unknown error|.*deprecated|insufficient permissions|err!|gpu .*|-?")


def reading(field: str, cell: str, unit: str = "", to_float: ToFloat = with_point) -> float | None:
    """None where the GPU has no such reading. Raises ValueError for one that no GPU could have."""
    quantity, text = QUANTITIES[field], cell.strip()[:100]
    if not (match := _VALUE.fullmatch(text)):
        if _NO_READING.fullmatch(text.lower()):
            return None
        raise ValueError("not a number")
    unit = unit_of(match[2]) or unit or next(iter(quantity.scales))
    if unit not in quantity.scales or not 0 <= (value := to_float(match[1]) * quantity.scales[unit]) <= quantity.most:
        raise ValueError("out of range")
    # Powered memory is never at 0 °C: that is a missing sensor.
    return None if field == "memory_temperature_c" and not value else quantity.convert(value)


def reason_bit(name: str) -> int | None:
    """For a name like `clocks_event_reasons.sw_power_cap`."""
    return BITS.get(_reason(name, counters=False))


def counter_field(name: str) -> str | None:
    """For a name like `clocks_event_reasons_counters.sw_power_cap`."""
    return _COUNTERS.get(_reason(name, counters=True))


def throttle_mask(states: list[tuple[int, str]]) -> int | None:
    """From each reason's bit and its `Active` or `Not Active`."""
    known = {bit: state for bit, text in states if (state := text.strip().lower()) in ("active", "not active")}
    return sum(bit for bit, state in known.items() if state == "active") if known else None


def _reason(name: str, counters: bool) -> str:
    text = re.sub(r"[\W_]+", "_", name.lower())
    if not re.match("_?clocks_(event|throttle)_reason", text) or ("_counters_" in text) != counters:
        return ""
    return next((reason for reason in BITS if re.search(_SPELLINGS.get(reason, reason), text)), "")
