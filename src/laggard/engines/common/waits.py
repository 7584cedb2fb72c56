"""The waits that requests have for reasons of their own, followed from their start and reported in pieces."""

import zlib
from dataclasses import dataclass
from typing import Any

from laggard.records.times import SECOND
from laggard.sdk import Recorder

MAX_WAITS = 500  # The most that are open at once, and the most that may begin in one second.
MAX_PIECES = 16  # Reported of one wait at one step. Each lasts a second, or longer if more would be needed.
_HASHED_CHARS = 1 << 18
_TOO_MANY = f"Over {MAX_WAITS} requests at once waited for a grammar, an adapter or the like; some waits are missing."


@dataclass(slots=True)
class OpenWait:
    sequence: str
    kind: str
    subject: str
    told_ns: int  # It has been reported up to this time.


class Waits:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.open: dict[Any, OpenWait] = {}  # By the engine's request.
        self._second = self._begun = 0

    def begin(self, request: Any, wait: OpenWait) -> bool:
        """False if there are too many."""
        if wait.told_ns // SECOND != self._second:
            self._second, self._begun = wait.told_ns // SECOND, 0
        if max(self._begun, len(self.open)) >= MAX_WAITS:
            self._recorder.not_visible(_TOO_MANY)
            return False
        self._begun += 1
        self.open[request] = wait
        return True

    def end(self, request: Any, now_ns: int) -> None:
        if wait := self.open.pop(request, None):
            self._tell(wait, now_ns, over=True)

    def end_all(self, now_ns: int) -> None:
        for request in list(self.open):
            self.end(request, now_ns)

    def tell_so_far(self, now_ns: int) -> None:
        """Call it at each step, so that neighbours who end earlier are judged with these waits."""
        for wait in self.open.values():
            if now_ns - wait.told_ns >= SECOND:
                self._tell(wait, now_ns, over=False)

    def _tell(self, wait: OpenWait, now_ns: int, over: bool) -> None:
        piece_ns = max(SECOND, (now_ns - wait.told_ns) // MAX_PIECES)
        while now_ns - wait.told_ns >= (1 if over else piece_ns):
            start_ns, wait.told_ns = wait.told_ns, min(now_ns, wait.told_ns + piece_ns)
            self._recorder.waited(wait.sequence, wait.kind, start_ns, wait.told_ns, subject=wait.subject)


def schema_hash(key: tuple[Any, str] | None) -> str:
    """`key` has the kind of grammar and its text. The hash tells schemas apart, and is too short to give one back."""
    return f"{zlib.crc32(key[1][:_HASHED_CHARS].encode(errors='replace')):08x}" if key else ""
