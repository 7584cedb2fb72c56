"""Reads `nvidia-smi -q -x` into the names and units of GpuSample."""

import re
from xml.etree import ElementTree

MIB = 2**20

# Field: where nvidia-smi's versions keep it, best first, and the factor to our unit.
NUMBERS = {
    "sm_clock_mhz": (["clocks/sm_clock"], 1),
    "max_sm_clock_mhz": (["max_clocks/sm_clock"], 1),
    "memory_clock_mhz": (["clocks/mem_clock"], 1),
    "temperature_c": (["temperature/gpu_temp"], 1),
    "memory_temperature_c": (["temperature/memory_temp"], 1),
    "power_w": (
        ["gpu_power_readings/instant_power_draw", "gpu_power_readings/power_draw", "power_readings/power_draw"],
        1,
    ),
    "power_limit_w": (["gpu_power_readings/current_power_limit", "power_readings/enforced_power_limit"], 1),
    "utilization_percent": (["utilization/gpu_util"], 1),
    "memory_utilization_percent": (["utilization/memory_util"], 1),
    "memory_used_bytes": (["fb_memory_usage/used"], MIB),
    "memory_total_bytes": (["fb_memory_usage/total"], MIB),
    "power_cap_ns_total": (["*/clocks_event_reasons_counters_sw_power_cap"], 1000),
    "sync_boost_ns_total": (["*/clocks_event_reasons_counters_sync_boost"], 1000),
    "sw_thermal_ns_total": (["*/clocks_event_reasons_counters_sw_therm_slowdown"], 1000),
    "hw_thermal_ns_total": (["*/clocks_event_reasons_counters_hw_therm_slowdown"], 1000),
    "power_brake_ns_total": (["*/clocks_event_reasons_counters_hw_power_brake"], 1000),
}
REASON_BITS = {
    "gpu_idle": 0x1,
    "applications_clocks_setting": 0x2,
    "sw_power_cap": 0x4,
    "hw_slowdown": 0x8,
    "sync_boost": 0x10,
    "sw_thermal_slowdown": 0x20,
    "hw_thermal_slowdown": 0x40,
    "hw_power_brake_slowdown": 0x80,
    "display_clocks_setting": 0x100,
}


def parse(xml: str) -> dict[str, dict]:
    """By UUID, the fields for which nvidia-smi has a value."""
    return {gpu.findtext("uuid", ""): _gpu(gpu) for gpu in ElementTree.fromstring(xml).findall("gpu")}


def _gpu(gpu: ElementTree.Element) -> dict:
    values: dict = {}
    for field, (paths, factor) in NUMBERS.items():
        numbers = [number for path in paths if (number := _number(gpu.findtext(path))) is not None]
        if numbers:
            values[field] = numbers[0] * factor
    for field, word in (("ecc_corrected_total", "_correctable"), ("ecc_uncorrected_total", "_uncorrectable")):
        counts = [_number(count.text) for count in gpu.findall("ecc_errors/volatile/*") if word in count.tag]
        if any(count is not None for count in counts):
            values[field] = sum(filter(None, counts))
    reasons = {
        reason.tag.partition("_reason_")[2]: reason.text
        for reason in gpu.findall("clocks_event_reasons/*") + gpu.findall("clocks_throttle_reasons/*")
        if reason.text in ("Active", "Not Active")
    }
    if reasons:
        values["throttle_mask"] = sum(bit for name, bit in REASON_BITS.items() if reasons.get(name) == "Active")
    processes = gpu.findall("processes/process_info")
    values["pids"] = [int(each.findtext("pid", "")) for each in processes if "C" in each.findtext("type", "")]
    values["mig_count"] = len(gpu.findall("mig_devices/mig_device"))
    return values


def _number(text: str | None) -> float | None:
    match = re.match(r"\d+(\.\d+)?", text or "")
    return float(match[0]) if match else None
