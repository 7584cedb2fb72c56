"""A bounded buffer between the threads that take readings and whoever drains them."""

import threading
from collections import deque
from typing import Generic, TypeVar

T = TypeVar("T")


class Outbox(Generic[T]):
    """Keeps the newest rows and counts the rest."""

    def __init__(self, limit: int) -> None:
        self._rows: deque[T] = deque(maxlen=limit)
        self._dropped = 0
        self._lock = threading.Lock()

    def put(self, row: T) -> None:
        with self._lock:
            self._dropped += len(self._rows) == self._rows.maxlen
            self._rows.append(row)

    def drain(self) -> list[T]:
        with self._lock:
            rows = list(self._rows)
            self._rows.clear()
        return rows

    def take_dropped(self) -> int:
        with self._lock:
            dropped, self._dropped = self._dropped, 0
        return dropped
