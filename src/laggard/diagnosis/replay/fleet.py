"""Routes the traffic over the replicas under a change, and gathers the latencies that its requests then have."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.diagnosis.replay.clock import CannotRun, Draw, Played
from laggard.diagnosis.replay.replica import Replica, sequences_of
from laggard.diagnosis.replay.schedulers.base import UNLIMITED
from laggard.diagnosis.replay.traffic import Gaps, Kind, Latencies, Traffic
from laggard.records.selection import stored_as

MAX_STEPS = 5_000_000
UNSEEN_SHARE = 0.05  # Of the engines' time. Batches that are rarer do not count for how far a change reaches.


@dataclass(frozen=True)
class Change:
    flags: Mapping[str, str] = field(default_factory=dict)  # With their dashes.
    load: float = 1
    replicas: int | None = None  # By default, as recorded.
    cache: float = 1  # Times each replica's.
    long_prompts: tuple[int, int] | None = None  # From so many tokens, they go to so many further replicas.
    prefill_replicas: int = 0  # Further replicas, which do all the prefills.
    tenant_rate: tuple[str, float] | None = None  # Its requests beyond so many a second wait outside the engine.


class Outcome(NamedTuple):
    latencies: Latencies
    seconds: float  # From the first start to the last end.
    backlog: float  # The share of the requests that still had no token when the last one arrived.
    evictions: int
    most_running: int
    most_tokens: int  # In a step.
    # For steps without a prefill and those with one: how many times the nearest that were seen, and their tokens.
    reach: tuple[tuple[float, int], ...]
    held_back_ms: float  # The longest wait of a tenant that is held to a rate.


class Fleet(NamedTuple):
    replicas: Sequence[Replica]
    traffic: Traffic
    home: Array  # Each request's place among the replicas.
    kinds: Sequence[Kind] = ()
    size: int = 1  # The most replicas that served at one time. Others came after them, under new names.

    @property
    def effort(self) -> float:
        return float(self.traffic.effort(self.home).sum())

    def take(self, rows: Array) -> "Fleet":
        return self._replace(traffic=self.traffic.take(rows), home=self.home[rows])


def changed(replica: Replica, change: Change) -> Replica:
    new = replica.with_flags(change.flags)
    if change.flags and (refusal := new.scheduler.refusal(new.settings)):
        raise CannotRun(
            f"{new.scheduler.engine.title} would not start: {new.settings.fill(refusal).replace('(now ', '(')}"
        )
    if change.cache != 1 and new.cache_tokens >= UNLIMITED:
        raise CannotRun("the size of the KV cache is not known; give its flag with --recorded-with")
    return new if change.cache == 1 else new.with_cache(round(new.cache_tokens * change.cache))


def replay(fleet: Fleet, change: Change, draw: Draw) -> Outcome:
    traffic, waits = fleet.traffic.moved(fleet.traffic.start * (1 / change.load - 1)), np.zeros(len(fleet.traffic))
    if change.tenant_rate:
        names = stored_as("tenant", change.tenant_rate[0])
        held = np.array([kind.tenant in names for kind in fleet.kinds])[traffic.kind]
        waits[held] = _waits(traffic.start[held], change.tenant_rate[1])
    jobs, rows = sequences_of(traffic.moved(waits))
    run = _Run([changed(replica, change) for replica in fleet.replicas], jobs, draw, change.load)
    count, everyone = change.replicas or fleet.size, np.arange(rows.size)
    arrivals, usual = jobs.handed.copy(), np.ones(rows.size, dtype=bool)
    if change.long_prompts:
        usual = jobs.prompt - jobs.cached < change.long_prompts[0]
        run.serve(everyone[~usual], arrivals, change.long_prompts[1])
    if change.prefill_replicas:
        one = np.ones(rows.size, dtype=int)
        reader = _Run(run.replicas, replace(jobs, output=one, allowed=one, drafts_kept=one - 1), draw, change.load)
        reader.serve(everyone[usual], arrivals, change.prefill_replicas)
        arrivals[usual], run.played = reader.first_token[usual], run.played + reader.played
        # The other replicas get the prompts' cache, and take in each request without a step of its own.
        mixing = dict.fromkeys(run.replicas[0].scheduler.engine.flags.get("mixed_steps", ()), "true")
        run.replicas = [replace(replica.with_flags(mixing), shared=0) for replica in run.replicas]
        run.jobs = replace(jobs, cached=jobs.prompt - 1)
    if count == fleet.size:
        run.serve(everyone[usual], arrivals, len(fleet.replicas), fleet.home[rows])
    else:
        run.serve(everyone[usual], arrivals, count)
    return run.outcome(traffic, rows, float(waits.max()))


def _waits(starts: Array, rate: float) -> Array:
    """A second's worth of requests may pass at once."""
    turns = np.arange(starts.size) * 1000 / rate
    due = turns + np.maximum.accumulate(starts - turns)
    return np.asarray(np.maximum(due - starts - max(0, 1000 - 1000 / rate), 0))


class _Run:
    def __init__(self, replicas: list[Replica], jobs: Traffic, draw: Draw, load: float) -> None:
        self.replicas, self.jobs, self._draw, self._load = replicas, jobs, draw, load
        self.first_token, self._last_token, self._max_gap = (np.full(len(jobs), np.nan) for _ in range(3))
        self.played: list[tuple[Replica, Played]] = []
        self._gaps: list[tuple[Gaps, Array]] = []

    def serve(self, rows: Array, arrivals: Array, count: int, home: Array | None = None) -> None:
        """Without a `home` for each, they go to the replicas in turn. A replica's engines always take turns."""
        rows = rows[np.argsort(arrivals[rows], kind="stable")]
        for place in range(count):
            replica = self.replicas[place % len(self.replicas)]
            its = rows[place::count] if home is None else rows[home[rows] == place]
            for own in filter(len, (its[group :: replica.groups] for group in range(replica.groups))):
                left = MAX_STEPS - sum(played.taken.size for _, played in self.played)
                played = replica.serve(self.jobs.take(own), arrivals[own], self._draw, self._load, left)
                self.first_token[own], self._last_token[own], self._max_gap[own] = played[:3]
                self.played.append((replica, played))
                self._gaps.append((played.gaps, own))

    def outcome(self, traffic: Traffic, rows: Array, held_back_ms: float) -> Outcome:
        """What a request's first and last token took from the engine to its observer stays as it was."""
        firsts = np.flatnonzero(np.diff(rows, prepend=-1))
        first, last = np.minimum.reduceat(self.first_token, firsts), np.maximum.reduceat(self._last_token, firsts)
        ttft = traffic.ttft + first - traffic.first_token
        e2e = last + traffic.end - traffic.last_token - traffic.start
        tpot = np.where(np.isnan(traffic.tpot), np.nan, (e2e - ttft) / np.maximum(traffic.output - 1, 1))
        by_request = {"ttft": ttft, "tpot": tpot, "max_gap": np.fmax.reduceat(self._max_gap, firsts), "e2e": e2e}
        return Outcome(
            Latencies(by_request, Gaps.joined([(gaps, rows[own]) for gaps, own in self._gaps])),
            seconds=float((traffic.start + e2e).max() - traffic.start.min()) / 1000,
            backlog=float(np.mean(first > traffic.handed.max())),
            evictions=sum(played.evictions for _, played in self.played),
            most_running=max(int(played.decodes.max()) for _, played in self.played),
            most_tokens=max(int((played.decodes + played.prefill_tokens).max()) for _, played in self.played),
            reach=(self._reach(False), self._reach(True)),
            held_back_ms=held_back_ms,
        )

    def _reach(self, has_prefill: bool) -> tuple[float, int]:
        columns = []
        for replica, played in self.played:
            own = (played.taken > 0) & ((played.prefill_tokens > 0) == has_prefill)
            tokens = played.decodes[own] * (1 + replica.drafts) + played.prefill_tokens[own]
            taken = np.bincount(tokens.astype(int), played.taken[own])
            tokens = np.flatnonzero(taken)
            columns.append((replica.costs.doublings_away(tokens, has_prefill), tokens, taken[tokens]))
        away, tokens, taken = map(np.concatenate, zip(*columns, strict=True))
        furthest_first = np.argsort(-away, kind="stable")
        in_all = sum(played.taken.sum() for _, played in self.played)
        common = furthest_first[np.cumsum(taken[furthest_first]) >= UNSEEN_SHARE * in_all]
        return (float(2 ** away[common[0]]), int(tokens[common[0]])) if common.size else (1, 0)
