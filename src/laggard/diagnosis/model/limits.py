"""Which of the scheduler's limits each step ran into."""

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.diagnosis.model.timeline import Timeline


class Limits:
    def __init__(self, timeline: Timeline, work: Array, prefill: Array) -> None:
        self.work, self.prefill = work, prefill  # Each tick's explained time, and the prefills' part of it.
        self.kv_usage = np.nan_to_num(timeline.kv_usage)
        self.left_out = timeline.waiting > 0  # The scheduler knew of a request and did not run it.
        settings, runs = timeline.evidence.settings, timeline.runs
        running, tokens = np.fmax(timeline.running, timeline.size), runs.total(runs.tokens)
        self.slots_full = self._at_limit(running, settings.number("slots"), unless=self.kv_usage >= 0.9)
        self.tokens_spent = self._at_limit(tokens, settings.number("token_budget"), unless=prefill == 0)
        # Without chunking, a prompt that does not fit in the rest of the budget waits although some is left.
        self.tokens_spent |= self.left_out & ~self.slots_full & (prefill > work / 2) & (self.kv_usage < 0.5)

    def _at_limit(self, used: Array, limit: int | None, unless: Array) -> Array:
        """Where the setting is not known, the limit is the most that was ever used, if someone waited then."""
        if limit is not None:
            return used >= limit
        at_most: Array = (used == used.max()) & ~unless
        return at_most if np.any(at_most & self.left_out) else np.zeros_like(at_most)
