"""Which of the scheduler's limits each step ran into: as it recorded, or else as the counts show."""

from typing import NamedTuple

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.diagnosis.evidence import first_sequence
from laggard.diagnosis.model.timeline import Timeline
from laggard.records.latency import handed_over_ns
from laggard.records.rows import KV_CACHE, PAUSED, SLOTS, TOKEN_BUDGET

FULL = 0.9  # Of the cache.
# The free tokens are an estimate, and a request takes whole blocks.
ROOM_TO_SPARE, SPARE_SHARE = 1.25, 0.02
STEPS_TO_FREE = 3  # With async scheduling, blocks are free only some steps after their request's last.


class _Queue(NamedTuple):
    """For each wait of a sequence, the steps that left it out."""

    first: Array
    stop: Array
    sequence: Array
    tokens: Array  # That it needs room for.
    admitted: Array
    evictions: int  # The waits after an eviction come first.


class Limits:
    def __init__(self, timeline: Timeline, work: Array, prefill: Array, options: Array) -> None:
        self.work, self.prefill = work, prefill  # Each tick's explained time, and the prefills' part of it.
        self.options = options  # The part that requests' sampling options added.
        self.time = timeline.duration  # A request that a limit kept out waited for all of it.
        self.kv_usage = np.nan_to_num(timeline.kv_usage)
        steps, settings, runs = timeline.steps, timeline.evidence.settings, timeline.runs
        # The scheduler knew of a request that could have run, and did not run it.
        self.left_out = timeline.waiting > timeline.deferred
        self.recorded, self.paused = ~steps.equal("stopped_by", ""), steps.equal("stopped_by", PAUSED)
        self.heads = steps.objects("blocked").copy()  # For each tick, the sequence that did not fit, or "".

        unsaid = self.left_out & ~self.recorded
        no_room, in_turn = self._from_the_queue(timeline) if unsaid.any() else (unsaid, unsaid)
        running, tokens = timeline.running, runs.total(runs.tokens)
        slots_full = self._at_limit(running, settings.number("slots"), unless=no_room | (self.kv_usage >= FULL))
        tokens_spent = self._at_limit(tokens, settings.number("token_budget"), unless=prefill == 0)
        cache_short = unsaid & no_room & ~slots_full & ~tokens_spent
        # Without chunking, a prompt that does not fit in the rest of the budget waits although some is left.
        tokens_spent |= unsaid & in_turn & ~slots_full & ~cache_short & (prefill > work / 2)
        self.slots_full, self.tokens_spent, self.cache_short = (
            np.where(self.recorded, steps.equal("stopped_by", limit), inferred)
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
        ticks, evictions = np.arange(usage.size), queue.evictions
        if not queue.first.size:
            return ticks < 0, ticks < 0
        # The first in turn that is still waiting, if it has come yet.
        head = evictions + np.searchsorted(np.maximum.accumulate(queue.stop[evictions:]), ticks, "right")
        head[np.append(queue.first, usage.size)[head] > ticks] = -1
        for index in reversed(range(evictions)):
            head[queue.first[index] : queue.stop[index]] = index
        left = np.sort(np.append(runs.stop[runs.next < 0], queue.first[:evictions]))
        let_in_by_leaver = np.searchsorted(left, queue.stop, "right") > np.searchsorted(
            left, queue.stop - STEPS_TO_FREE
        )
        as_one_left = (let_in_by_leaver | ~queue.admitted)[head]
        # Cached tokens may be shared with others, so they say nothing of the cache's size.
        shared = np.fmax(runs.owners.floats("cached_tokens"), 0)[runs.owner]
        capacity = runs.total(runs.context_0 + runs.growth - shared, runs.growth) / np.maximum(usage, 1e-9)
        needed = queue.tokens[head] * ROOM_TO_SPARE + (timeline.evidence.settings.number("kv_block") or 0)
        too_large = (usage > 0) & (needed > (1 - usage - SPARE_SHARE) * capacity)
        signs = np.sum([too_large, as_one_left, usage >= FULL], axis=0)
        no_room = (head >= 0) & ((signs >= 2) | (head < evictions))
        unnamed = no_room & ~self.recorded
        self.heads[unnamed] = queue.sequence[head[unnamed]]
        return no_room, head >= 0


def _queue(timeline: Timeline) -> _Queue:
    """Lists the waits in queue order. One that later ones overtook had a reason of its own, and held nobody up."""
    evidence, runs, ticks = timeline.evidence, timeline.runs, len(timeline.steps)
    evicted = []
    for name, evictions in runs.preempted.items():
        for tick in evictions:
            back = next((run.first for run in runs.of(name) if run.first > tick), None)
            gone = np.searchsorted(timeline.start, evidence.request_of(name).end_ns - evidence.origin_ns)
            evicted.append((tick, back or int(gone), name, np.inf, True))
    only_one, requests = ticks == len(evidence.records.steps), evidence.requests
    queued = evidence.times_of(requests, "queued_ns", handed_over_ns)
    order = np.flatnonzero((requests.ints(handed_over_ns) > 0) & (only_one | timeline.served))
    own = requests.take(order := order[np.argsort(queued[order], kind="stable")])
    came = np.searchsorted(timeline.start, queued[order])
    until, admitted = evidence.times_of(own, "first_scheduled_ns", "end_ns"), own.ints("first_scheduled_ns") >= 0
    stops = np.maximum(np.searchsorted(timeline.start, until, "right") - admitted, 0)
    next_in = np.minimum.accumulate(np.where(admitted, stops, ticks)[::-1])[::-1]
    tokens = np.fmin(own.floats("prompt_tokens") - np.fmax(own.floats("cached_tokens"), 0), np.inf)
    in_turn = (came < stops) & (stops <= next_in)
    columns = [each[in_turn] for each in (came, stops, own.objects(first_sequence), tokens, admitted)]
    if evicted:
        columns = [np.append(np.array(a, b.dtype), b) for a, b in zip(zip(*evicted, strict=True), columns, strict=True)]
    return _Queue._make([*columns, len(evicted)])
