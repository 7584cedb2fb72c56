"""Figures as an alert says them."""


def lasting(length_ns: float) -> str:
    seconds = length_ns / 1e9
    units = (("d", 86_400), ("h", 3600), ("min", 60))
    unit, size = next(((unit, size) for unit, size in units if seconds >= 2 * size or seconds == size), ("s", 1))
    return f"{seconds / size:.0f} {unit}"


def percent(share: float) -> str:
    return f"{100 * share:.0f}%" if 0.1 <= share <= 0.99 else f"{100 * share:.3g}%"
