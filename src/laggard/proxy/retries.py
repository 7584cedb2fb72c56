"""Remembers attempts that did not complete, so that a client's retry can be timed from its first try."""

from typing import NamedTuple

from cachetools import FIFOCache

MAX_BODIES = 4096
MAX_PER_BODY = 64
REMEMBER_NS = 150 * 10**9  # Longer than the official clients wait between tries.


class FailedAttempt(NamedTuple):
    retry_count: int
    first_start_ns: int
    end_ns: int


class Retries:
    """Remembers attempts that did not complete, so that a client's retry can be timed from its first try."""

    def __init__(self) -> None:
        self._by_body: FIFOCache[bytes, list[FailedAttempt]] = FIFOCache(MAX_BODIES)

    def remember(self, body_hash: bytes, attempt: FailedAttempt) -> None:
        self._by_body[body_hash] = [*self._by_body.pop(body_hash, ()), attempt][-MAX_PER_BODY:]

    def claim(self, body_hash: bytes, retry_count: int, start_ns: int) -> FailedAttempt | None:
        """Of several callers with one body, it takes the nearest attempt, which claims the least delay."""
        attempts = self._by_body.get(body_hash, [])
        earlier = [a for a in attempts if a.retry_count < retry_count and 0 <= start_ns - a.end_ns <= REMEMBER_NS]
        if nearest := max(earlier, default=None):
            attempts.remove(nearest)
        return nearest
