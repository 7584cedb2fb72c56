"""Learns each replica of a sample: its flags, as far as they were not recorded, and its costs."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from laggard.diagnosis.arrays import Concurrency, floats
from laggard.diagnosis.replay import costs
from laggard.diagnosis.replay.fleet import Fleet
from laggard.diagnosis.replay.guessing import guessed
from laggard.diagnosis.replay.replica import Replica
from laggard.diagnosis.replay.sample import Sample, SeenReplica
from laggard.diagnosis.replay.schedulers import SCHEDULERS
from laggard.diagnosis.replay.schedulers.base import UNLIMITED, Scheduler
from laggard.diagnosis.replay.steps import StepTable
from laggard.diagnosis.replay.traffic import Traffic
from laggard.errors import LaggardError
from laggard.records.engines import ENGINES, EngineSettings

MAX_PICKUP_MS = 10
MIN_USAGE = 0.001
TIMES_AT_A_LIMIT = 8
EXACT_SHARE = 0.9  # Of the requests, with all the tokens that they asked for.


def scheduler_of(sample: Sample) -> Scheduler:
    """An engine that has no model of its own is taken to work as vLLM does."""
    return SCHEDULERS.get(sample.replicas[0].engine, SCHEDULERS["vllm"])


def learn(sample: Sample, told: Mapping[str, str]) -> Fleet:
    """`told` has flags that the user says were in force."""
    places = {replica.name: place for place, replica in enumerate(sample.replicas)}
    home = np.array([places.get(kind.replica, -1) for kind in sample.kinds])[sample.traffic.kind]
    replicas: list[Replica] = []
    for place, seen in enumerate(sample.replicas):
        own = sample.traffic.take(np.flatnonzero(home == place))
        busiest = replicas[0] if replicas else None
        replicas.append(_replica(replace(seen, flags={**seen.flags, **told}), scheduler_of(sample), own, busiest))
    starts = [sample.traffic.start[home == place] for place in range(len(replicas))]
    at_once = Concurrency(floats(own[0] for own in starts), floats(own[-1] for own in starts)).most
    return Fleet(replicas, sample.traffic, home, sample.kinds, at_once)


def _replica(seen: SeenReplica, scheduler: Scheduler, traffic: Traffic, busiest: Replica | None) -> Replica:
    recorded = EngineSettings(_without_idle_limits(seen.flags, scheduler), scheduler.name)
    if (recorded.number("stages") or 1) > 1:
        raise LaggardError("the replay does not model pipeline stages, so it cannot say what this engine would do")
    defaults = {name: flag.default for name, flag in scheduler.flags.items() if flag.default}
    waits = (traffic.scheduled - traffic.handed)[~np.isnan(traffic.scheduled)]
    pickup = float(np.clip(np.quantile(waits, 0.02), 0, MAX_PICKUP_MS)) if waits.size else 0
    groups = min(max(recorded.number("groups") or 1, seen.steps.groups if seen.steps else 1), len(traffic))
    if seen.steps and seen.steps.table.taken.size >= costs.MIN_STEPS:
        table, learned = seen.steps.table, costs.learn(seen.steps, recorded.number("graph_tokens") or np.inf)
        drafts = round(table.decode_tokens.sum() / max(table.decodes.sum(), 1)) - 1
        shown = {
            **_limits_shown(table, recorded, defaults),
            **scheduler.overlap_flag(bool(table.overlapped.mean() > 0.5)),
        }
        replica = Replica(
            seen.name, scheduler, {**defaults, **recorded.by_flag, **shown}, learned, groups, max(drafts, 0)
        )
        replica = _with_cache_shown(replica, table, traffic)
    elif busiest:
        replica = replace(busiest.with_flags(recorded.by_flag), name=seen.name, costs=replace(busiest.costs, upsets=[]))
    else:
        unlearned = Replica(seen.name, scheduler, {**defaults, **recorded.by_flag}, costs.FREE, groups, pickup=pickup)
        replica = guessed(unlearned, recorded, traffic)
    evicts = seen.steps and seen.steps.table.evicted.any()  # SGLang evicts no request whose length it knows.
    is_exact = bool(np.mean(traffic.output == traffic.allowed) > EXACT_SHARE and not evicts)
    return replace(replica.holding(traffic), pickup=pickup, is_exact=is_exact)


def _without_idle_limits(flags: Mapping[str, str], scheduler: Scheduler) -> dict[str, str]:
    """A second flag for one limit that is not below the first follows it, and must not hold back a change to it."""
    kept = dict(flags)
    for first, *others in (scheduler.engine.flags["slots"], scheduler.engine.flags["token_budget"]):
        for flag in others:
            if flag not in scheduler.flags and kept.get(flag) == kept.get(first):
                kept.pop(flag, None)
    return kept


def _limits_shown(table: StepTable, recorded: EngineSettings, defaults: Mapping[str, str]) -> dict[str, str]:
    """A limit that was not recorded is what steps reached again and again while others waited, or else out of reach."""
    shown = {}
    for setting, used in (("slots", table.running), ("token_budget", table.decode_tokens + table.prefill_tokens)):
        if (flag := ENGINES[recorded.name].flags[setting][0]) not in recorded.by_flag:
            most = int(used.max())
            is_limit = np.sum((used == most) & ((table.waiting != 0) | (table.prefills > 0))) >= TIMES_AT_A_LIMIT
            shown[flag] = str(most if is_limit else max(most, int(defaults[flag])))
    return shown


def _with_cache_shown(replica: Replica, table: StepTable, traffic: Traffic) -> Replica:
    """The cache's size if it was not recorded, or else how much of it requests share."""
    whole = (table.prefills == 0) & (table.running == table.decodes) & (table.kv_usage > MIN_USAGE)
    if not whole.any():
        return replica
    members, usage = table.decodes[whole], table.kv_usage[whole]
    held = table.context[whole] + members * (1 + (replica.settings.number("kv_block") or 1)) / 2
    if replica.cache_tokens >= UNLIMITED:
        fullest = usage >= np.quantile(usage, 0.8)
        return replica.with_cache(round(float(np.median((held / usage)[fullest]))) + 8)
    spared = float(np.sum(held - usage * replica.cache_tokens) / members.sum())
    cached = float(np.average(traffic.cached, weights=traffic.output))
    return replace(replica, shared=float(np.clip(spared / cached, 0, 1)) if cached else 0)
