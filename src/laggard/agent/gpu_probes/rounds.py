"""Decides which thread reads which GPU."""

import threading
import time

from laggard.agent.gpu_probes.watcher import Watcher

MAX_OVERRUN_S = 0.5


class Round:
    """One thread that reads GPUs in turn, since waking a thread costs more than a reading.

    When a round overruns, the GPU that holds it up keeps that thread and the others move to a new one.
    """

    def __init__(self, watchers: list[Watcher], period_s: float, stopping: threading.Event) -> None:
        self._watchers, self._period_s, self._stopping = watchers, period_s, stopping
        self._lock = threading.Lock()
        self._current: Watcher | None = None
        self._began_s = 0.0
        threading.Thread(target=self._run, name="laggard-gpus", daemon=True).start()

    def shed(self, limit_s: float) -> list[Watcher]:
        """If this round has run for longer than the limit, gives up every GPU but the one being read."""
        with self._lock:
            if self._current is None or time.monotonic() - self._began_s <= limit_s:
                return []
            others = [watcher for watcher in self._watchers if watcher is not self._current]
            self._watchers = [self._current]
            return others

    def _run(self) -> None:
        due_s = time.monotonic()
        while not self._stopping.is_set():
            self._began_s = time.monotonic()
            for watcher in self._watchers:
                with self._lock:
                    if watcher not in self._watchers:
                        break
                    self._current = watcher
                watcher.sample()
            with self._lock:
                self._current = None
            # Missed turns are not made up: a slow driver must not be called without rest.
            now_s = time.monotonic()
            due_s = max(due_s + self._period_s, now_s + self._period_s / 10)
            time.sleep(due_s - now_s)
