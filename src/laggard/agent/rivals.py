"""Names the outside process that takes a starved engine process's CPUs. It looks only while one is starved."""

import time
from collections.abc import Container

import psutil

from laggard.records.rows import MAX_LABEL_CHARS

EVERY_S = 0.5
MAX_CPU_SHARE = 0.02  # Of the agent's own time, however many processes the host has.
BUSY = 0.15  # Of a core.


class Rivals:
    def __init__(self) -> None:
        self._cpu_s: dict[int, float] = {}
        self._busy: list[psutil.Process] = []  # Busiest first.
        self._looked_at, self._wait_s = float("-inf"), EVERY_S

    def of(self, pid: int, engine_pids: Container[int | None]) -> str:
        """Its name and pid, never its arguments; "" if none is known."""
        if time.monotonic() - self._looked_at >= self._wait_s:
            self._look()
        for process in self._busy:
            try:
                if process.pid not in engine_pids and process.cpu_num() in psutil.Process(pid).cpu_affinity():
                    name = process.name().encode(errors="replace").decode()
                    return f"{name[: MAX_LABEL_CHARS // 2]} (pid {process.pid})"
            except psutil.Error:
                continue
        return ""

    def _look(self) -> None:
        now, cpu_before = time.monotonic(), time.thread_time()
        elapsed, before, self._cpu_s, shares = now - self._looked_at, self._cpu_s, {}, {}
        for process in psutil.process_iter():
            try:
                self._cpu_s[process.pid] = used = sum(process.cpu_times()[:2])
            except psutil.Error:
                continue
            # An old look says nothing of who is busy now.
            if elapsed < 3 * self._wait_s and (share := (used - before.get(process.pid, used)) / elapsed) >= BUSY:
                shares[process] = share
        self._busy = sorted(shares, key=lambda process: -shares[process])
        self._looked_at, self._wait_s = now, max(EVERY_S, (time.thread_time() - cpu_before) / MAX_CPU_SHARE)
