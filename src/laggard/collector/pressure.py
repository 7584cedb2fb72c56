"""Lets verdicts give way while batches are answered too slowly for agents to keep up."""

import threading
import time

SLOW_S = 0.9  # An agent has a batch a second to send.
LASTS_S = 2.0
MAX_WAIT_S = 10.0  # Verdicts slow down, and never stop.


class Pressure:
    def __init__(self) -> None:
        self._until_s = 0.0

    def answered(self, after_s: float) -> None:
        if after_s > SLOW_S:
            self._until_s = time.monotonic() + LASTS_S

    def give_way(self, stop: threading.Event) -> None:
        latest_s = time.monotonic() + MAX_WAIT_S
        while (left_s := min(self._until_s, latest_s) - time.monotonic()) > 0 and not stop.wait(left_s):
            pass
