"""A part that runs on its own thread for as long as a `with` block lasts."""

import logging
import threading
from abc import ABC, abstractmethod
from typing import Self

RETRY_S = 2.0

log = logging.getLogger(__name__)


class Background(ABC):
    def __init__(self, name: str) -> None:
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    @abstractmethod
    def _run(self) -> None:
        """Returns soon after `_stop` is set."""


class Repeating(Background):
    """Works again and again, and once more as it stops. A failure is logged once, and the work is tried again."""

    def __init__(self, name: str, on_failure: str, retry_s: float = RETRY_S) -> None:
        super().__init__(name)
        self._on_failure, self._retry_s = on_failure, retry_s

    @abstractmethod
    def _work(self, last: bool) -> float:
        """Returns the seconds to wait before the next time."""

    def _run(self) -> None:
        pause_s, failing, last = 0.0, False, False
        while not last:
            last = self._stop.wait(pause_s)
            try:
                pause_s, failing = self._work(last), False
            except Exception as error:
                if not failing:
                    log.warning("%s: %s", self._on_failure, error)
                pause_s, failing = self._retry_s, True
