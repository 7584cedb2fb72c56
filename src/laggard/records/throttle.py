"""NVML's reasons for holding a GPU's clock down."""

REASONS = {
    0x1: "idle",
    0x2: "application_clocks",
    0x4: "sw_power_cap",
    0x8: "hw_slowdown",
    0x10: "sync_boost",
    0x20: "sw_thermal",
    0x40: "hw_thermal",
    0x80: "power_brake",
    0x100: "display",
    0x200: "board_limit",
    0x400: "reliability",
}
BITS = {name: bit for bit, name in REASONS.items()}


def throttle_reasons(mask: int | None) -> list[str]:
    """The reasons in a mask, without `idle`, which slows nobody."""
    return [name for bit, name in REASONS.items() if mask and mask & bit and name != "idle"]
