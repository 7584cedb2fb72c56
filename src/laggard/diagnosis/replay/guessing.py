"""A replica without steps: the flags and prices whose replay comes closest to what its requests measured."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from laggard.diagnosis.arrays import Concurrency
from laggard.diagnosis.replay import fitted
from laggard.diagnosis.replay.clock import Draw
from laggard.diagnosis.replay.fleet import Change, Fleet, replay
from laggard.diagnosis.replay.replica import Replica
from laggard.diagnosis.replay.schedulers.base import UNLIMITED
from laggard.diagnosis.replay.traffic import Traffic
from laggard.errors import LaggardError
from laggard.records.engines import EngineSettings

EFFORT = 15_000  # Of the requests on which guesses are compared.
MIN_TRIED, MAX_TRIED = 20, 1000
BUDGETS = (2048, 8192, 4096, 1024, 512, 256, 128, 64)  # The likeliest first.
CLEARLY_CLOSER = 0.9  # A later guess at the flags must be so much closer than an earlier one.
NUDGES = (1.3, 1.15, 1.1, 1.05, 1.03, 1.02)
_NUDGED = (("step",), ("token", "attention"), ("decode", "context_alone", "context_mixed"))


def guessed(replica: Replica, recorded: EngineSettings, traffic: Traffic) -> Replica:
    timed = traffic.take(np.flatnonzero(traffic.first_token >= traffic.handed))
    tried = _around_the_worst(timed) if len(timed) else timed
    best, least = None, np.inf
    for guess in _guesses(replica, recorded, timed, tried) if len(timed) else ():
        budget = guess.settings.number("token_budget") or UNLIMITED
        if learned := fitted.fit(timed, budget, guess.scheduler.overlaps(guess.settings), guess.groups):
            guess = replace(guess.holding(traffic), costs=learned)
            if (distance := _distance(guess, tried)) < CLEARLY_CLOSER * least:
                best, least = guess, distance
    if not best:
        raise LaggardError("a replay needs steps, or the time of each request's first token, and these have neither")
    guesses_cache = best.cache_tokens != replica.cache_tokens
    for nudge in NUDGES:
        for names in (*_NUDGED, *[()] * guesses_cache):
            for factor in (nudge, 1 / nudge):
                if (distance := _distance(guess := _nudged(best, names, factor).holding(traffic), tried)) < least:
                    best, least = guess, distance
                    break
    return best


def _around_the_worst(traffic: Traffic) -> Traffic:
    """Limits show where requests waited longest. Most of these come before that, as the backlog builds."""
    effort = np.cumsum(traffic.effort(np.zeros(len(traffic))))
    worst = int(np.argmax(traffic.first_token - traffic.handed))
    by_effort = np.searchsorted(effort, effort[worst] - 0.8 * EFFORT)
    first = int(np.clip(by_effort, worst - 0.8 * MAX_TRIED, max(0, worst - MIN_TRIED)))
    count = np.clip(np.searchsorted(effort, effort[first] + EFFORT) - first, 2 * MIN_TRIED, MAX_TRIED)
    return traffic.take(np.arange(len(traffic))[first : first + count])


def _nudged(replica: Replica, prices: tuple[str, ...], factor: float) -> Replica:
    """Multiplies these prices by `factor`, or the cache's size if none are named."""
    if not prices:
        return replica.with_cache(round(replica.cache_tokens * factor))
    new = replica.costs.prices._replace(**{name: getattr(replica.costs.prices, name) * factor for name in prices})
    return replace(replica, costs=replace(replica.costs, prices=new))


def _guesses(replica: Replica, recorded: EngineSettings, traffic: Traffic, tried: Traffic) -> Iterator[Replica]:
    """What kept requests waiting may have been nothing, the slots or the cache."""
    slots, budget = (replica.scheduler.engine.flags[setting][0] for setting in ("slots", "token_budget"))
    running = Concurrency(fitted.prefill_began(traffic), traffic.last_token - 1e-3).most // replica.groups
    limited = [replica]
    if slots not in recorded.by_flag and running:
        limited = [replica.with_flags({slots: str(max(running, it))}) for it in (int(replica.flags[slots]), 0)]
    if replica.cache_tokens >= UNLIMITED:
        limited.append(limited[0].with_cache(_most_held(tried) // replica.groups))
    for each in limited:
        if budget in recorded.by_flag:
            yield each
            continue
        for tokens in (tokens for tokens in BUDGETS if tokens > running or tokens == max(BUDGETS)):
            fewer = {} if slots in recorded.by_flag else {slots: str(min(int(each.flags[slots]), tokens))}
            yield each.with_flags({budget: str(tokens), **fewer})


def _most_held(own: Traffic) -> int:
    """The most tokens that were held as a request ended."""
    done = (own.last_token[:, None] - own.first_token) / np.maximum(own.last_token - own.first_token, 1e-3)
    return int((((done >= 0) & (done <= 1)) * (own.prompt + done * own.output)).sum(axis=1).max())


def _distance(replica: Replica, traffic: Traffic) -> float:
    """How far the replay is from what was measured, request by request and as distributions."""
    replayed = replay(Fleet([replica], traffic, np.zeros(len(traffic), int)), Change(), Draw()).latencies.by_request
    distance = 0.0
    for metric, measured in (("ttft", traffic.ttft), ("tpot", traffic.tpot), ("e2e", traffic.end - traffic.start)):
        if (known := (measured > 0) & (replayed[metric] > 0)).any():
            then, was = np.log(replayed[metric][known]), np.log(measured[known])
            distance += np.abs(then - was).mean() + np.abs(np.sort(then) - np.sort(was)).mean()
    return distance
