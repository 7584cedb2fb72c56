"""Why rows of a batch are skipped."""

import numpy as np

from laggard.diagnosis.arrays import Array


class Faults:
    """A row's first fault is the one that counts."""

    def __init__(self, left_out: Array) -> None:
        self.sound: Array = ~left_out
        self._why: dict[int, str] = {}

    def add(self, faulty: Array, why: str) -> None:
        if faulty.any():
            self._why |= dict.fromkeys(np.flatnonzero(faulty & self.sound).tolist(), why)
            self.sound = self.sound & ~faulty

    def in_order(self) -> list[tuple[int, str]]:
        """Each with its place in the batch."""
        return sorted(self._why.items())
