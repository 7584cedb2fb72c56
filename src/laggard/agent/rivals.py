"""Names the outside process that takes a starved engine process's CPUs. It looks only while one is starved."""

import contextlib
import time
from collections.abc import Container

import psutil

from laggard.records.rows import MAX_LABEL_CHARS

LOOK_EVERY_S = 0.5
MAX_CPU_SHARE = 0.02  # Of the agent's own time, however many processes the host has.
BUSY = 0.15  # Of a core.
MAX_BUSY = 16


class Rivals:
    """Names the outside process that takes a starved engine process's CPUs. It looks only while one is starved."""

    def __init__(self) -> None:
        self._cpu_s: dict[int, float] = {}
        self._busy: list[tuple[psutil.Process, float]] = []  # With its share of a core, busiest first.
        self._looked_at, self._wait_s = float("-inf"), LOOK_EVERY_S

    def of(self, pid: int, engine_pids: Container[int | None]) -> str:
        """Its name and pid, never its arguments; "" if none is known."""
        if time.monotonic() - self._looked_at >= self._wait_s:
            self._look()
        try:
            cores = psutil.Process(pid).cpu_affinity()
        except psutil.Error:
            return ""
        for process, share in self._busy:
            with contextlib.suppress(psutil.Error), process.oneshot():
                # Only a main thread's CPU is known. Where other threads do the work, it must be a lot of it.
                at_work = process.status() == psutil.STATUS_RUNNING or share >= 1
                if at_work and process.pid not in engine_pids and process.cpu_num() in cores:
                    name = process.name().encode(errors="replace").decode()
                    return f"{name[: MAX_LABEL_CHARS // 2]} (pid {process.pid})"
        return ""

    def _look(self) -> None:
        now, cpu_before = time.monotonic(), time.thread_time()
        elapsed, before, self._cpu_s, shares = now - self._looked_at, self._cpu_s, {}, {}
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                self._cpu_s[process.pid] = used = sum(process.cpu_times()[:2])
                # An old look says nothing of who is busy now.
                if elapsed < 3 * self._wait_s and (share := (used - before.get(process.pid, used)) / elapsed) >= BUSY:
                    shares[process] = share
        self._busy = sorted(shares.items(), key=lambda pair: -pair[1])[:MAX_BUSY]
        self._looked_at, self._wait_s = now, max(LOOK_EVERY_S, (time.thread_time() - cpu_before) / MAX_CPU_SHARE)
