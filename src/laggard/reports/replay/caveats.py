"""What a replay cannot know, in sentences."""

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.diagnosis.replay.fleet import Change, Fleet, Outcome
from laggard.diagnosis.replay.sample import Sample
from laggard.diagnosis.replay.schedulers import SCHEDULERS
from laggard.diagnosis.replay.schedulers.base import UNLIMITED
from laggard.diagnosis.replay.traffic import Traffic
from laggard.records.summary import LEVELS
from laggard.reports.figures import enough_for
from laggard.runtime.units import duration

MAX_TURNAROUND_MS = 250
CLOSED_LOOP_SHARE = 0.4
NOTED_REACH = 2
OVERLOADED = 0.1  # Of the requests, still without a token when the last one arrives.
CLOSED_LOOP = (
    "The clients seem to wait for an answer before they send again. A faster engine would then get more requests, "
    "and a slower one fewer, but the replay keeps the recorded arrivals. Record at a fixed rate to settle it."
)


def is_closed_loop(traffic: Traffic) -> bool:
    """Whether far more requests come just after an answer than just before one."""
    ends, starts = np.sort(traffic.end), traffic.start
    near_ms = min(MAX_TURNAROUND_MS, float(np.ptp(starts)) / starts.size / 4)

    def share_with_an_end(since: Array, until: Array) -> float:
        return float(np.mean(np.searchsorted(ends, until, "right") > np.searchsorted(ends, since)))

    after, before = share_with_an_end(starts - near_ms, starts), share_with_an_end(starts, starts + near_ms)
    return after - before > CLOSED_LOOP_SHARE


def of_the_recording(sample: Sample, fleet: Fleet, told: set[str]) -> list[str]:
    replica, seen, notes = fleet.replicas[0], sample.replicas[0], []
    engine, flags = replica.scheduler.engine, replica.flags
    if seen.engine not in SCHEDULERS:
        unknown = f"There is no model of {seen.engine[:40]}'s scheduler" if seen.engine else "The engine is not known"
        notes.append(f"{unknown}, so it is taken to work as {engine.title} does.")
    if not replica.costs.from_steps:
        notes.append("There are no steps, so costs are fitted from the requests' times, which is less exact.")
    limits = [engine.flags[setting][0] for setting in ("slots", "token_budget")]
    if not replica.costs.from_steps and replica.cache_tokens < UNLIMITED:
        limits += replica.scheduler.cache_flag(replica.settings, replica.cache_tokens)
    if guessed := [f"{flag} {flags[flag]}" for flag in limits if flag not in seen.flags and flag not in told]:
        notes.append(
            f"It assumes {' and '.join(guessed)}, which the rows do not say. Give others with --recorded-with."
        )
    if replica.cache_tokens >= UNLIMITED:
        notes.append("The size of the KV cache is not known, so it never runs out.")
    if replica.settings.value("kv_connector") not in (None, "null", "False", "false"):
        notes.append("The engine has a KV connector, whose transfers and remote prefills are not modelled.")
    if replica.drafts:
        notes.append("Each request keeps as many speculative tokens as it did, and they take no room in the cache.")
    if (completed := int(fleet.traffic.completed.sum())) < enough_for(LEVELS["p99"]):
        notes.append(f"A P99 of {completed:,} requests rests on the slowest few, and another run may differ widely.")
    return notes


def of_a_change(change: Change, fleet: Fleet, outcome: Outcome, unchanged: Outcome) -> list[str]:
    notes = []
    if max(outcome.reach)[0] >= NOTED_REACH and outcome is not unchanged:
        notes.append(f"{unseen(outcome)}, so the range is wider. {load_test(outcome)}")
    if outcome.backlog > max(OVERLOADED, 1.5 * unchanged.backlog):
        notes.append(
            f"The engine would not keep up: {outcome.backlog:.0%} of requests are still waiting when the last one "
            "arrives. The longer such traffic lasts, the worse it gets."
        )
    if outcome.evictions > 2 * unchanged.evictions + len(fleet.traffic) / 100:
        notes.append(
            f"The KV cache would run out, and evict {outcome.evictions:,} times, from {unchanged.evictions:,}."
        )
    if change.replicas not in (None, fleet.size):
        notes.append(
            "The replicas get requests in turn, and each request finds as much of its prompt cached as it did."
        )
    if change.prefill_replicas:
        notes.append("Moving a prompt's cache between replicas is taken to be free. Add its time to TTFT.")
    if change.tenant_rate:
        waits = duration(outcome.held_back_ms)
        notes.append(f"The figures are of the other tenants. That tenant's requests wait outside for up to {waits}.")
    return notes


def unseen(outcome: Outcome, change: str = "It") -> str:
    times, _ = max(outcome.reach)
    return f"{change} makes steps of {_batch(outcome)}, {times:.0f} times off the nearest that were recorded"


def load_test(outcome: Outcome) -> str:
    return f"A minute of load that makes steps of {_batch(outcome)}, recorded on one replica, would settle it."


def _batch(outcome: Outcome) -> str:
    decodes, prefills = outcome.reach
    return f"{decodes[1]:,} decodes" if decodes >= prefills else f"{prefills[1]:,} tokens with a prefill"
