"""Which of the scheduler's limits each step ran into: as it recorded, or else as the counts show."""

from typing import NamedTuple

import numpy as np

from laggard.diagnosis.arrays import Array, floats
from laggard.diagnosis.model.timeline import Timeline
from laggard.records.latency import handed_over_ns
from laggard.records.rows import KV_CACHE, PAUSED, SLOTS, TOKEN_BUDGET

FULL = 0.9  # Of the cache.
# The free tokens are an estimate, and a request takes whole blocks.
ROOM_TO_SPARE, SPARE_SHARE = 1.25, 0.02
STEPS_TO_FREE = 3  # With async scheduling, blocks are free only some steps after their request's last.


class _Queued(NamedTuple):
    """The steps that left one sequence out."""

    first: int
    stop: int
    sequence: str
    tokens: float  # That it needs room for.
    admitted: bool = True
    evicted: bool = False


class Limits:
    def __init__(self, timeline: Timeline, work: Array, prefill: Array, options: Array) -> None:
        self.work, self.prefill = work, prefill  # Each tick's explained time, and the prefills' part of it.
        self.options = options  # The part that requests' sampling options added.
        self.time = timeline.duration  # A request that a limit kept out waited for all of it.
        self.kv_usage = np.nan_to_num(timeline.kv_usage)
        steps, settings, runs = timeline.steps, timeline.evidence.settings, timeline.runs
        # The scheduler knew of a request that could have run, and did not run it.
        self.left_out = timeline.waiting > [step.deferred or 0 for step in steps]
        stopped_by = np.array([step.stopped_by for step in steps])
        self.recorded, self.paused = stopped_by != "", stopped_by == PAUSED
        self.heads = {tick: step.blocked for tick, step in enumerate(steps) if step.blocked}  # Those that did not fit.

        unsaid = self.left_out & ~self.recorded
        no_room, in_turn = self._from_the_queue(timeline) if unsaid.any() else (unsaid, unsaid)
        running, tokens = np.fmax(timeline.running, timeline.size), runs.total(runs.tokens)
        slots_full = self._at_limit(running, settings.number("slots"), unless=no_room | (self.kv_usage >= FULL))
        tokens_spent = self._at_limit(tokens, settings.number("token_budget"), unless=prefill == 0)
        cache_short = unsaid & no_room & ~slots_full & ~tokens_spent
        # Without chunking, a prompt that does not fit in the rest of the budget waits although some is left.
        tokens_spent |= unsaid & in_turn & ~slots_full & ~cache_short & (prefill > work / 2)
        self.slots_full, self.tokens_spent, self.cache_short = (
            np.where(self.recorded, stopped_by == limit, inferred)
            for limit, inferred in ((SLOTS, slots_full), (TOKEN_BUDGET, tokens_spent), (KV_CACHE, cache_short))
        )

    def _at_limit(self, used: Array, limit: int | None, unless: Array) -> Array:
        """Where the setting is not known, the limit is the most that was ever used, if someone waited then."""
        if limit is not None:
            return used >= limit
        at_most: Array = (used == used.max()) & ~unless
        return at_most if np.any(at_most & self.left_out) else np.zeros_like(at_most)

    def _from_the_queue(self, timeline: Timeline) -> tuple[Array, Array]:
        """Whether the queue's head was waiting for cache blocks, and whether anyone waited in turn at all.

        It was if it did not fit, and got in only as another request left. In a full cache either sign will do.
        """
        queue, runs, usage = _queue(timeline), timeline.runs, self.kv_usage
        head = np.full(usage.size, -1)
        for index in reversed(range(len(queue))):
            head[queue[index].first : queue[index].stop] = index
        if not queue:
            return head >= 0, head >= 0
        left = np.sort([own[-1].stop for own in runs.by_sequence.values()] + [q.first for q in queue if q.evicted])
        stops = floats(each.stop for each in queue)
        let_in_by_leaver = np.searchsorted(left, stops, "right") > np.searchsorted(left, stops - STEPS_TO_FREE)
        as_one_left = (let_in_by_leaver | [not each.admitted for each in queue])[head]
        # Cached tokens may be shared with others, so they say nothing of the cache's size.
        shared = floats(owner.cached_tokens or 0 for owner in runs.owners)[runs.owner]
        capacity = runs.total(runs.context_0 + runs.growth - shared, runs.growth) / np.maximum(usage, 1e-9)
        needed = floats(each.tokens for each in queue)[head] * ROOM_TO_SPARE
        needed += timeline.evidence.settings.number("kv_block") or 0
        too_large = (usage > 0) & (needed > (1 - usage - SPARE_SHARE) * capacity)
        signs = np.sum([too_large, as_one_left, usage >= FULL], axis=0)
        no_room = (head >= 0) & ((signs >= 2) | np.array([each.evicted for each in queue])[head])
        for tick in np.flatnonzero(no_room & ~self.recorded).tolist():
            self.heads[tick] = queue[head[tick]].sequence
        return no_room, head >= 0


def _queue(timeline: Timeline) -> list[_Queued]:
    """In the order of their turns. One that later ones overtook had a reason of its own, and held nobody up."""
    evidence, runs, ticks = timeline.evidence, timeline.runs, len(timeline.steps)
    queue = []
    for name, evictions in runs.preempted.items():
        for tick in evictions:
            back = next((run.first for run in runs.by_sequence.get(name, ()) if run.first > tick), None)
            gone = np.searchsorted(timeline.start, evidence.request_of(name).end_ns - evidence.origin_ns)
            queue.append(_Queued(tick, back or int(gone), name, np.inf, evicted=True))
    only_one = ticks == len(evidence.records.steps)
    own = [each for each in evidence.requests if handed_over_ns(each) and (only_one or timeline.knows(each))]
    own.sort(key=lambda each: each.queued_ns or handed_over_ns(each) or 0)
    came = np.searchsorted(timeline.start, evidence.times(each.queued_ns or handed_over_ns(each) for each in own))
    until = evidence.times(each.first_scheduled_ns or each.end_ns for each in own)
    admitted = np.array([each.first_scheduled_ns is not None for each in own], dtype=bool)
    stops = np.maximum(np.searchsorted(timeline.start, until, "right") - admitted, 0)
    next_in = np.minimum.accumulate(np.where(admitted, stops, ticks)[::-1])[::-1]
    for index in np.flatnonzero((came < stops) & (stops <= next_in)).tolist():
        request = own[index]
        tokens = np.inf if request.prompt_tokens is None else request.prompt_tokens - (request.cached_tokens or 0)
        queue.append(_Queued(int(came[index]), int(stops[index]), request.sequences[0], tokens, bool(admitted[index])))
    return queue
