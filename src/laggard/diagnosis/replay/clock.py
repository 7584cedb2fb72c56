"""Runs one engine's steps on a virtual clock, and works out when each job got its tokens."""

from array import array
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.diagnosis.replay.costs import Costs, Priced, Upset
from laggard.diagnosis.replay.schedulers.base import Jobs, Scheduler, Stints
from laggard.diagnosis.replay.traffic import Gaps
from laggard.errors import LaggardError
from laggard.records.engines import EngineSettings

_NEVER = Upset(np.inf, 1, 0)


class CannotRun(LaggardError):
    """The engine would not start with these flags, could not serve this traffic, or takes too many steps for it."""


class Draw(NamedTuple):
    """What a replay leaves to chance."""

    seed: int = 0
    lean: float = 0  # 1 makes each step as slow as it may be, and -1 as fast.


class Played(NamedTuple):
    """By job, and then by step."""

    first_token: Array
    last_token: Array
    max_gap: Array
    gaps: Gaps
    evictions: int
    decodes: Array
    prefill_tokens: Array
    taken: Array


class _Lazily(dict[int, Priced]):
    def __init__(self, make: Callable[[int], Priced]) -> None:
        self._make = make

    def __missing__(self, tokens: int) -> Priced:
        return self.setdefault(tokens, self._make(tokens))


def play(
    scheduler: Scheduler,
    settings: EngineSettings,
    costs: Costs,
    jobs: Jobs,
    arrivals: Array,
    draw: Draw,
    load: float,
    most_steps: int,
) -> Played:
    """`arrivals` rise. The recorded stalls and slow spells come `load` times sooner, as the requests do."""
    stints: Stints = []
    plan, prices, width = scheduler.plan(settings, jobs, stints), costs.prices, 1 + jobs.drafts
    random = np.random.default_rng(draw.seed)
    alone = _Lazily(lambda tokens: costs.priced(tokens, False, draw.lean, random))
    mixed = _Lazily(lambda tokens: costs.priced(tokens, True, draw.lean, random))
    overlaps, launches_itself = scheduler.overlaps(settings), scheduler.launches_itself(settings)
    upsets: Iterator[Upset] = (each._replace(at=each.at / load) for each in costs.upsets)
    upset, due = next(upsets, _NEVER), [*arrivals.tolist(), np.inf]
    log = array("d")  # For each step: when its tokens were taken in, its decodes and prefill tokens, its time.
    now = end = launched = -np.inf  # The scheduler's time, and when the last step ended and was launched.
    arrived, pace, waking = 0, 1.0, 0.0
    next(plan)
    for _ in range(most_steps):
        while due[arrived] <= now:
            arrived += 1
        if (batch := plan.send(arrived)) is None:
            if arrived == arrivals.size:
                return _played(np.frombuffer(log).reshape(-1, 4).T, np.array(stints).reshape(-1, 3).T, arrivals.size)
            now, waking = due[arrived], prices.waking if due[arrived] > end else 0
            continue
        decodes, context, prefills, tokens, attention = batch
        if prefills:
            ms, noise, launch, launch_share = mixed[decodes * width + tokens]
            ms += prices.context_mixed * context + prices.prefill * prefills + prices.attention * attention
        elif decodes:
            ms, noise, launch, launch_share = alone[decodes * width]
            ms += prices.context_alone * context
        else:  # Those who remain wait for the last step's result.
            now = max(now, end)
            log.fromlist([now, 0, 0, 0])
            continue
        ms, waking = (ms + prices.decode * decodes + waking) * next(noise) * pace, 0
        before, begin = end, end if end > now else now
        end = begin + ms
        while upset.at < end:
            end += max(0, upset.stall - max(0, begin - upset.at))
            pace, upset = upset.pace, next(upsets, _NEVER)
        if overlaps:
            launched = max(now, launched) + launch + launch_share * (end - begin)
            end = launched if launched > end else end
            now = max(now, before, launched if launches_itself else now)
            if log and log[-1]:
                log[-4] = now
        else:
            now = end
        log.fromlist([end, decodes, tokens, end - begin])
    raise CannotRun("that takes too many steps to replay; give a shorter range")


def _played(steps: Array, stints: Array, jobs: int) -> Played:
    taken_in, decodes, prefill_tokens, taken = steps
    job, first_step, last_step = stints[:, np.argsort(stints[0], kind="stable")]
    # A stint's tokens come at its prefill's end, and then at each of `ticks[first:stop]`.
    counted, ticks = np.cumsum(decodes > 0), np.append(taken_in[decodes > 0], [np.nan] * 2)
    first, stop, began = counted[first_step], counted[last_step], taken_in[first_step]
    decoded, resumed = stop > first, np.diff(job, prepend=-1) == 0
    ended, between = np.where(decoded, ticks[stop - 1], began), np.diff(ticks)
    after_prefill = np.where(decoded, ticks[first] - began, np.nan)
    after_eviction = np.where(resumed, began - np.roll(ended, 1), np.nan)
    stop = np.maximum(stop - 1, first)
    longest = np.where(stop > first, np.maximum.reduceat(between, np.column_stack([first, stop]).ravel())[::2], np.nan)
    firsts = np.flatnonzero(~resumed)
    max_gap = np.fmax.reduceat(np.fmax(longest, np.fmax(after_prefill, after_eviction)), firsts)
    ms, single = np.concatenate([between, after_prefill, after_eviction]), between.size + np.arange(2 * job.size)
    gaps = Gaps(ms, np.ones(ms.size, np.int32), np.tile(job, 3), np.append(first, single), np.append(stop, single + 1))
    last_token = np.maximum.reduceat(ended, firsts)
    return Played(began[firsts], last_token, max_gap, gaps, job.size - jobs, decodes, prefill_tokens, taken)
