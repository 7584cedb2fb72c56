"""The steps that some requests were in, and those that they sat out although they had been admitted.

Where a step either reads prompts or decodes, as in SGLang, that is how another request's prefill stalls it. In any
engine it is also the time after its last step, until the scheduler has launched the next and takes in the result.
"""

import numpy as np

from laggard.diagnosis.arrays import Array, begins_anew, ranges
from laggard.diagnosis.columns import Columns
from laggard.diagnosis.model.timeline import Timeline
from laggard.records.rows import Request


class Turns:
    """The runs of one request after another, each request's in time order."""

    def __init__(self, timeline: Timeline, requests: Columns[Request], start: Array, end: Array) -> None:
        """A sequence's name may be used again, so a request has only the runs between its `start` and `end`."""
        self._runs = runs = timeline.runs
        first, last = timeline.position(start), timeline.position(end)
        sequences, users = runs.sequence_of(requests.items("sequences").keys(None)), requests.row_of_items("sequences")
        sequences, users = sequences[sequences >= 0], users[sequences >= 0]
        counts = np.diff(runs.turn_of)[sequences]
        run, request = runs.in_turn[ranges(runs.turn_of[sequences], counts)], np.repeat(users, counts)
        is_its_own = (runs.stop[run] > first[request]) & (runs.first[run] < last[request])
        run, request = run[is_its_own], request[is_its_own]
        until = self._sits_out_until(timeline, run, request, requests.counts("sequences"))
        order = np.argsort(request * runs.count + run)
        self.run, self.until, self.under_way_from = run[order], until[order], timeline.under_way_from(run[order])
        self.counts = np.bincount(request, minlength=len(requests))
        self._firsts = np.cumsum(self.counts) - self.counts
        self.evicted_at = np.full(len(requests), np.inf)  # For each request, the first tick that evicted it.
        for place, each in enumerate(requests if runs.preempted else ()):
            ticks = (tick for name in each.sequences for tick in runs.preempted.get(name, ()) if tick >= first[place])
            self.evicted_at[place] = min(ticks, default=np.inf)

    def of(self, requests: Array) -> tuple[Array, Array]:
        """The turns of each of these, and for each turn the place of its request among them."""
        counts = self.counts[requests]
        return ranges(self._firsts[requests], counts), np.repeat(np.arange(requests.size), counts)

    def runs_of(self, request: int) -> Array:
        return np.asarray(self.run[self._firsts[request] :][: self.counts[request]])

    def _sits_out_until(self, timeline: Timeline, run: Array, request: Array, sequences: Array) -> Array:
        """The position until which each run's sequence then had a place but no turn. They come sequence by sequence."""
        runs = self._runs
        stop, is_last = runs.stop[run], np.roll(begins_anew(request) | begins_anew(runs.sequence[run]), -1)
        # In a pipeline, a turn comes only once in as many steps as there are stages.
        back = np.roll(runs.first[run], -1).astype(float)
        back = np.where(~is_last & (back - stop >= timeline.stages), back, stop)
        if timeline.stages == 1:
            lasts = np.flatnonzero(is_last)
            all_ran = np.bincount(request[lasts], minlength=sequences.size) == sequences
            lasts = lasts[np.lexsort((-stop[lasts], request[lasts]))]
            back[lasts[begins_anew(request[lasts]) & all_ran[request[lasts]]]] = np.inf
        evicted_at = np.full(runs.count, np.inf)
        for name, ticks in runs.preempted.items():
            for each in runs.of(name):
                evicted_at[each.place] = next((tick for tick in ticks if tick > each.first), np.inf)
        return np.asarray(np.maximum(stop, np.minimum(back, evicted_at[run])))
