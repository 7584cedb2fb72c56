"""Counts finished requests."""

from collections import Counter
from collections.abc import Iterable, Mapping

from cachetools import FIFOCache

from laggard.records import wire

MAX_RECORDERS = 128  # Past this the longest silent is forgotten, and its own `Tally.safe` stands in.


class RequestCounter:
    """Counts each recorder's finished requests, so that those lost on the way here are known to the last one."""

    def __init__(self, spooled: Mapping[str, int]) -> None:
        self._heard: FIFOCache[str, int] = FIFOCache(MAX_RECORDERS)
        self._heard.update(spooled)

    def ended(self, recorder: str, requests: int = 1) -> None:
        if recorder:
            self._heard[recorder] = self._heard.pop(recorder, 0) + requests

    def missed(self, tally: wire.Tally) -> int:
        """Its requests that never got here, or died with an earlier agent."""
        known = self._heard.get(tally.recorder, 0)
        if tally.requests > known:
            self.ended(tally.recorder, tally.requests - known)
        return max(0, tally.requests - max(known, tally.safe))

    def settled(self, waiting: Iterable[str]) -> dict[str, int]:
        """The counts without the requests that have not become rows yet. `waiting` names the recorder of each."""
        return dict(Counter(self._heard) - Counter(waiting))
