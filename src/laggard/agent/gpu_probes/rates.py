"""Turns a traffic counter into a rate."""

# 32 bits of bytes last 0.13 s on a full PCIe 4 link. Over a longer gap than this, whole turns are too likely.
MAX_NARROW_GAP_S = 0.5


class Rate:
    def __init__(self, unit_bytes: int, *, may_be_narrow: bool = False) -> None:
        """`may_be_narrow`: NVML says that it wraps but not where, so assume 32 bits until it exceeds them."""
        self._unit_bytes = unit_bytes
        self._narrow = may_be_narrow
        self._last: tuple[int, float] | None = None

    def bytes_per_s(self, counter: int, now_s: float) -> float | None:
        """None for the first reading, after a reset, and when wraps cannot be counted."""
        last, self._last = self._last, (counter, now_s)
        self._narrow = self._narrow and counter < 2**32
        if last is None or now_s <= last[1]:
            return None
        before, gap_s = last[0], now_s - last[1]
        if self._narrow and gap_s > MAX_NARROW_GAP_S:
            return None
        turn = 2**32 if self._narrow else 2**64
        moved = (counter - before) % turn
        if not self._narrow and moved > turn // 2:
            return None
        return moved * self._unit_bytes / gap_s
