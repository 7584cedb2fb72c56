"""A part that runs on its own thread for as long as a `with` block lasts."""

import threading
from abc import ABC, abstractmethod
from typing import Self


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
