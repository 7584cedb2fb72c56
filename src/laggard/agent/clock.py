"""Turns the recorders' monotonic readings into epoch times: the host's, or the collector's where those are wrong."""

import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from laggard.agent.spool.shifting import SAME_CLOCK_NS, ClockSetting
from laggard.records.times import SECOND

TOLERANCE_NS = SECOND  # A clock that is no further from the collector's is right.
AGREEMENT_NS = 30 * SECOND  # The clock changes only if all answers of so long are against it.
MAX_ANSWERS = 1000


class _Answer(NamedTuple):
    """The collector read its clock during the call, which bounds when the host booted by that clock."""

    heard_ns: int
    earliest_ns: int
    latest_ns: int

    @property
    def took_ns(self) -> int:
        return self.latest_ns - self.earliest_ns

    def allows(self, booted_ns: int) -> bool:
        return self.earliest_ns - TOLERANCE_NS <= booted_ns <= self.latest_ns + TOLERANCE_NS


def _ahead_ns(clock: Callable[[], int], of: Callable[[], int]) -> int:
    # Losing the CPU between the two reads only makes it larger.
    return min(-of() + clock() for _ in range(3))


def _slept_ns() -> int:
    """How long the host has been suspended. The monotonic clock leaves that out."""
    boot_clock = getattr(time, "CLOCK_BOOTTIME", None)
    return 0 if boot_clock is None else _ahead_ns(partial(time.clock_gettime_ns, boot_clock), time.monotonic_ns)


def _boot_id() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""


class Clock:
    """`heard` and `checked` may be called on another thread. What they learn takes effect at the next `adjust`."""

    def __init__(
        self,
        monotonic_ns: Callable[[], int] = time.monotonic_ns,
        epoch_ns: Callable[[], int] = time.time_ns,
        slept_ns: Callable[[], int] = _slept_ns,
    ) -> None:
        self.monotonic_ns, self._epoch_ns, self._read_slept_ns = monotonic_ns, epoch_ns, slept_ns
        self._lock, self._boot = threading.Lock(), _boot_id()
        self._slept_ns, self._host_read_ns = slept_ns(), monotonic_ns()
        self.offset_ns = self.host_offset_ns = self.first_offset_ns = _ahead_ns(self._epoch_ns, self.monotonic_ns)
        self._host_booted_ns = self._booted_ns = self.offset_ns - self._slept_ns
        self._answers: deque[_Answer] = deque(maxlen=MAX_ANSWERS)
        self._is_checked = self._was_checked = False
        self.setting = self._setting()  # That of `offset_ns`.

    def now_ns(self) -> int:
        return self.monotonic_ns() + self.offset_ns

    def steady_ns(self) -> int:
        """Never adjusted, for readings that are kept a while or taken on other threads."""
        return self.monotonic_ns() + self.first_offset_ns

    def epoch(self, monotonic_ns: int | None) -> int | None:
        return None if monotonic_ns is None else monotonic_ns + self.offset_ns

    def adjust(self) -> int:
        """Returns how far the clock has moved."""
        with self._lock:
            self._follow_host()
            before_ns, self.offset_ns = self.offset_ns, self._booted_ns + self._slept_ns
            self.host_offset_ns = self._host_booted_ns + self._slept_ns
            self.setting = self._setting()
            return self.offset_ns - before_ns

    def checked(self) -> ClockSetting | None:
        """None until a collector has answered, and again from when the host's clock is set."""
        with self._lock:
            self._follow_host()
            return self._setting() if self._is_checked else None

    def heard(self, asked_ns: int, collector_ns: int | None) -> None:
        """An answer has just come to a call that began at `asked_ns`. `collector_ns` is None if it gave no time."""
        now_ns = self.monotonic_ns()
        with self._lock:
            self._follow_host()
            if asked_ns < self._host_read_ns:
                return  # The collector may share the clock that was set meanwhile.
            if collector_ns is not None:
                told_ns = collector_ns - self._slept_ns
                self._answers.append(_Answer(now_ns, told_ns - now_ns, told_ns - asked_ns))
                while self._answers[0].heard_ns < now_ns - AGREEMENT_NS:
                    self._answers.popleft()
                self._booted_ns = self._choose()
            elif not self._is_checked:
                self._booted_ns = self._host_booted_ns
            self._is_checked = self._was_checked = True

    def _choose(self) -> int:
        """Any answer that allows the present clock keeps it, so collectors that disagree do not make it flap."""
        quick = [answer for answer in self._answers if answer.took_ns <= TOLERANCE_NS]
        present, host = self._booted_ns, self._host_booted_ns
        for booted_ns in (host, present) if quick and not self._is_checked else (present, host):
            if any(answer.allows(booted_ns) for answer in quick or self._answers):
                return booted_ns
        best = min(self._answers, key=lambda answer: answer.took_ns)
        # After a slow answer it moves no further than it must, which cannot make it worse.
        return best.earliest_ns + best.took_ns // 2 if quick else min(max(present, best.earliest_ns), best.latest_ns)

    def _follow_host(self) -> None:
        """NTP slews both clocks alike, so the offset moves only when the wall clock is set or the host slept."""
        offset_ns = _ahead_ns(self._epoch_ns, self.monotonic_ns)
        if abs(offset_ns - self._host_booted_ns - self._slept_ns) > SAME_CLOCK_NS:
            self._slept_ns, self._host_read_ns = self._read_slept_ns(), self.monotonic_ns()
            self._host_booted_ns = offset_ns - self._slept_ns
            # Only a new answer can tell whether the collector's clock was set too.
            self._answers.clear()
            self._is_checked = False
            if not self._was_checked:
                self._booted_ns = self._host_booted_ns

    def _setting(self) -> ClockSetting:
        return ClockSetting(self._boot, self._booted_ns, self._booted_ns - self._host_booted_ns, self._is_checked)
