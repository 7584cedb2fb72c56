"""Turns the recorders' monotonic readings into epoch times."""

import time
from collections.abc import Callable

MAX_DRIFT_NS = 250_000_000


class Clock:
    def __init__(
        self, monotonic_ns: Callable[[], int] = time.monotonic_ns, epoch_ns: Callable[[], int] = time.time_ns
    ) -> None:
        self.monotonic_ns, self._epoch_ns = monotonic_ns, epoch_ns
        self.offset_ns = self._read_offset()

    def follow_steps(self) -> None:
        """NTP slews both clocks alike, so the offset moves only when the wall clock is set or the host slept."""
        if abs((offset := self._read_offset()) - self.offset_ns) > MAX_DRIFT_NS:
            self.offset_ns = offset

    def now_ns(self) -> int:
        return self.monotonic_ns() + self.offset_ns

    def epoch(self, monotonic_ns: int | None) -> int | None:
        return None if monotonic_ns is None else monotonic_ns + self.offset_ns

    def _read_offset(self) -> int:
        # Losing the CPU between the two reads only makes it larger.
        return min(-self.monotonic_ns() + self._epoch_ns() for _ in range(3))
