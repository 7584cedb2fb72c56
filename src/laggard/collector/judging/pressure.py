"""Lets verdicts give way while batches are answered too slowly for agents to keep up."""

import threading
import time
from math import inf

SLOW_S = 0.4  # An agent has a batch a second to send, and one that is behind must send them much faster.
AT_ONCE_S = 0.15
MAX_SENDERS = 2000
LASTS_S = 2.0
MAX_WAIT_S = 30.0  # Verdicts slow down, and never stop.


class Pressure:
    def __init__(self) -> None:
        self._until_s = 0.0
        self._answered_s: dict[str, float] = {}

    def answered(self, sender: str, after_s: float) -> None:
        """A sender that came back at once is behind."""
        now_s = time.monotonic()
        if after_s > SLOW_S and now_s - after_s - self._answered_s.get(sender, -inf) < AT_ONCE_S:
            self._until_s = now_s + LASTS_S
        if len(self._answered_s) >= MAX_SENDERS:
            self._answered_s.clear()
        self._answered_s[sender] = now_s

    def give_way(self, stop: threading.Event) -> None:
        latest_s = time.monotonic() + MAX_WAIT_S
        while (left_s := min(self._until_s, latest_s) - time.monotonic()) > 0 and not stop.wait(left_s):
            pass
