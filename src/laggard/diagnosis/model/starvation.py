"""When an engine process was ready to run and got no CPU, and who had it."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from laggard.diagnosis.arrays import Array, Curve, middle, rolling_median, stretches
from laggard.diagnosis.evidence import Samples
from laggard.diagnosis.model.ledger import MeasuredClaim
from laggard.diagnosis.model.ranks import near_sum
from laggard.diagnosis.model.timeline import Timeline
from laggard.records.engines import FRONT_END, SCHEDULER, rank_of
from laggard.records.verdicts import Basis, Culprit

# Shares of the time spent in the run queue. Two sound workers that share two cores with the scheduler and the front
# end waited for up to 0.31 of three samples, and 0.23 of LASTING_SAMPLES.
STARVED_ABOVE_USUAL = 0.25
STARVED_BRIEFLY, STARVED_LASTINGLY = 0.4, 0.28
MOST_THAT_IS_USUAL = 0.2
LASTING_SAMPLES = 21
MIN_SOUND_SHARE = 0.1  # Of the samples. Fewer do not show what is usual.
MAX_RIVALS = 8  # Each takes a column as long as the recording.
RIVAL_SAMPLES = 21  # A long spell may have one rival after another.
ONE_THREAD = 1.5  # A process's CPU time over its main thread's. Beyond it, that thread spins while the others wait.
NEAR_SAMPLES = 3


class Rival(NamedTuple):
    name: str  # An outside process, one of the engine's own by its role, or "".
    basis: Basis = "measured"


class Spell(NamedTuple):
    process: str
    rival: str
    ns: Array  # For each tick, at most this.
    sure_ns: Array  # The wait that fell in the process's own part of the tick.
    basis: Basis
    exact: bool = False  # Each step timed it. `sure_ns` is then the loss to all rivals.

    def claim(self, culprit: Culprit, counts: Array, subject: str = "") -> MeasuredClaim:
        """Claims only the ticks that the mask `counts` marks."""
        ns, sure_ns, exact = self.ns * counts, self.sure_ns * counts, self.exact
        return MeasuredClaim(ns, culprit, self.basis, exact, subject=subject, sure_ns=sure_ns, stretches=exact)


def smoothed(losses: Array) -> Array:
    """A counter moves when a wait ends, so a wait may show one sample late."""
    padded = np.concatenate([[0], losses, [0]])
    return np.asarray(np.max([padded[:-2], padded[1:-1], padded[2:]], axis=0))


def spells(timeline: Timeline) -> list[Spell]:
    """The result is cached, since several causes ask for it."""
    if timeline not in _found:
        _found[timeline] = list(_spells(timeline))
    return _found[timeline]


_found = WeakKeyDictionary[Timeline, list[Spell]]()


def _spells(timeline: Timeline) -> Iterator[Spell]:
    host = [(name, samples) for name, samples in timeline.evidence.host if timeline.depends_on(name)]
    has_workers = any(rank_of(name) is not None for name, _ in host)
    timed = _timed_by_steps(timeline, host, has_workers)
    in_all = np.sum(list(timed.values()), axis=0)
    for name, samples in host:
        lengths = np.maximum(samples.lengths, 1)
        shares = np.minimum(samples.rises("runqueue_wait_ns") / lengths, 1)
        starved = _starved(shares)
        if name not in timed and not starved.any():
            continue
        usual = _usual(shares, starved)
        part = _its_part(timeline, name, has_workers)
        for rival, during in _rivals(timeline, name, samples, starved, (shares - usual) * lengths).items():
            # Within one long step it may only have been yielding to the engine's own busy process.
            # What is in doubt counts only beyond the usual wait.
            doubtful = (timeline.duration > 2 * np.median(lengths)) & (not rival.name)
            if exact := name in timed:
                share = _share_of_ticks(timeline, samples, during)
                kept = np.maximum(1 - doubtful * usual * timeline.duration / np.maximum(in_all, 1), 0)
                most, sure = timed[name] * kept * share, in_all * kept * (share > 0)
            else:
                most, sure = (
                    _share_of_ticks(timeline, samples, np.maximum(each - usual, 0) * (during & starved))
                    * np.minimum(limit, timeline.duration)
                    for each, limit in ((smoothed(shares), part.most_ns), (shares, part.sure_ns))
                )
            doubtful |= "inferred" in (part.basis, rival.basis)
            yield Spell(name, rival.name, most * ~doubtful, sure * ~doubtful, "measured", exact)
            yield Spell(name, rival.name, most * doubtful, sure * doubtful, "inferred", exact)


def _share_of_ticks(timeline: Timeline, samples: Samples, shares: Array) -> Array:
    """Turns a share of each time between samples into a share of each tick."""
    ns = timeline.within(Curve.of_losses(samples.times, shares * samples.lengths))
    return np.asarray(ns / np.maximum(timeline.duration, 1))


def _timed_by_steps(timeline: Timeline, host: list[tuple[str, Samples]], has_workers: bool) -> dict[str, Array]:
    """By process, what each tick lost while a rank that computes on one CPU was kept off it."""
    ranks, names, pids = timeline.ranks, {}, Counter(name for name, _ in host)
    waited = np.zeros(ranks.step.shape)
    for name, samples in host:
        rank = timeline.rank_in(name)
        if not ranks.numbers or (rank is None and has_workers) or pids[name] > 1:
            continue
        column = 0 if rank is None else ranks.numbers.index(rank)
        is_alone = samples.rises("process_cpu_ns").sum() <= ONE_THREAD * samples.rises("cpu_ns").sum()
        if not is_alone or np.isnan(ranks.off_cpu[:, column]).all() or _only_launches(timeline, column):
            continue
        # Within a collective it may only have been waiting for another rank.
        off = np.maximum(np.nan_to_num(ranks.off_cpu[:, column] - np.nan_to_num(ranks.collective[:, column])), 0)
        # A thread that sleeps is off the CPU too, but not in the run queue.
        in_samples = np.diff(np.interp(samples.times, timeline.end, np.cumsum(off)))
        queued = near_sum(samples.rises("runqueue_wait_ns"), NEAR_SAMPLES)
        share = np.minimum(1, queued / np.maximum(near_sum(in_samples, NEAR_SAMPLES), 1))
        waited[:, column], names[name] = off * _share_of_ticks(timeline, samples, share), column
    working = np.nan_to_num(np.where(np.isnan(ranks.working), ranks.step, ranks.working))
    for group in ranks.peer_groups if names else ():
        # Peers wait for the last of them, so their step lost only what that one would have been sooner.
        own = waited[:, group]
        lost = working[:, group].max(axis=1) - (working[:, group] - own).max(axis=1)
        waited[:, group] = own * (lost * timeline.exposed / np.maximum(own.sum(axis=1), 1))[:, None]
    return {name: np.minimum(waited[:, column], timeline.duration) for name, column in names.items()}


def _only_launches(timeline: Timeline, column: int) -> bool:
    """A GPU runs on while its host waits, and the launch itself may be hidden behind the step before."""
    ranks = timeline.ranks
    if any(each.device.startswith("cuda") for each in timeline.evidence.records.processes):
        return True
    step, launch = np.nan_to_num(ranks.step[:, column]), np.nan_to_num(ranks.end[:, column] - ranks.start[:, column])
    return bool(middle(np.abs(step - launch)) > 0.01 * middle(step))


def _starved(shares: Array) -> Array:
    over_three = np.convolve(shares, np.ones(3) / 3)[1:-1]
    proven = over_three > min(float(middle(shares)) + STARVED_ABOVE_USUAL, STARVED_BRIEFLY)
    proven |= rolling_median(shares, LASTING_SAMPLES) > STARVED_LASTINGLY
    # A spell goes on through its milder moments, or those would pass for sound steps.
    starved = np.zeros(shares.size, dtype=bool)
    for first, stop in stretches(proven | (over_three > MOST_THAT_IS_USUAL)):
        starved[first:stop] = proven[first:stop].any()
    return np.asarray(smoothed(starved) > 0)


def _usual(values: Array, starved: Array) -> float:
    return float(np.median(values[~starved])) if np.mean(~starved) >= MIN_SOUND_SHARE else 0


class _Part(NamedTuple):
    """How much of each tick depended on one process having a CPU."""

    most_ns: Array
    sure_ns: Array
    basis: Basis = "measured"


def _its_part(timeline: Timeline, process: str, has_workers: bool) -> _Part:
    """The scheduler and the workers spin while they wait for each other, and starving one then costs nothing."""
    ranks, rank, duration = timeline.ranks, timeline.rank_in(process), timeline.duration
    if not ranks.numbers:
        most = 0 * duration if rank is None and has_workers else duration
        return _Part(most, most, "inferred" if has_workers else "measured")
    if rank is None and has_workers:
        outside = np.nan_to_num(duration - np.fmax.reduce(ranks.step, axis=1))
        outside = np.maximum(outside - min(np.median(outside), MOST_THAT_IS_USUAL * np.median(duration)), 0)
        outside *= outside > MOST_THAT_IS_USUAL * duration  # Less is jitter, which sound steps have too.
        return _Part(outside, outside)
    column = 0 if rank is None else ranks.numbers.index(rank)  # Without workers, the scheduler runs the model.
    step, end = (np.nan_to_num(each[:, column]) for each in (ranks.step, ranks.end))
    if _only_launches(timeline, column):
        return _Part(duration, np.clip(end - timeline.begin, 0, duration) * (end <= timeline.end), "inferred")
    slack = np.nan_to_num(np.fmax.reduce(ranks.working, axis=1) - ranks.working[:, column])
    # While it spins in a collective for a rank that is still at work, nothing depends on it.
    own = duration if rank is None else np.maximum(step - np.fmin(slack, ranks.collective[:, column]), 0)
    return _Part(own, own)


def schedulers_part(timeline: Timeline) -> Array:
    """The most of each tick that went by in the scheduler's own process."""
    has_workers = any(rank_of(each.process) is not None for each in timeline.evidence.records.processes)
    return _its_part(timeline, SCHEDULER, has_workers).most_ns


def _rivals(timeline: Timeline, process: str, samples: Samples, starved: Array, lost: Array) -> dict[Rival, Array]:
    """The samples in which each had the CPU: the one that was seen during most of the loss nearby."""

    def nearby(values: Array) -> Array:
        reach = RIVAL_SAMPLES // 2
        return np.convolve(values * starved, np.ones(RIVAL_SAMPLES))[reach : reach + starved.size]

    seen, lost = samples.rows.objects("rival")[1:], np.maximum(lost, 1)
    half_lost = nearby(lost) / 2
    # The agent may catch an idle thread of the starved process, which wants the CPU as much as its main one.
    counts = (seen != process) | (nearby(samples.rises("process_cpu_ns") - samples.rises("cpu_ns")) > half_lost)
    named = counts & (seen != "")
    # One that was seen only in passing does not account for the spell.
    is_known = nearby(named) >= np.maximum(nearby(counts) / 3, 1)
    names = [name for name, _ in Counter(seen[named].tolist()).most_common(MAX_RIVALS)]
    scores = {Rival(""): np.zeros(starved.size)}
    own = {name for name, _ in timeline.evidence.host}
    for name in names:
        # The engine's own processes are always busy, so they are seen whenever the true rival is missed.
        scores[Rival(name, "inferred" if name in own else "measured")] = (
            nearby(lost * named * (seen == name)) * is_known
        )
    for name, used in _own_cpu(timeline, process, samples, starved):
        rise = nearby(used - _usual(used, starved))
        rival = Rival(name, "inferred")
        scores[rival] = scores.get(rival, 0) + rise * (rise > half_lost) * ~is_known
    in_passing = [named & (seen == rival.name) for rival in scores]  # Outside a spell, each sample speaks for itself.
    best = np.argmax(np.where(starved, list(scores.values()), in_passing), axis=0)
    return {rival: during for index, rival in enumerate(scores) if (during := best == index).any()}


def _own_cpu(timeline: Timeline, process: str, samples: Samples, starved: Array) -> Iterator[tuple[str, Array]]:
    """What each of the engine's processes on that host used between these samples, if it can be told from the usual."""
    hosts = {each.process: each.host for each in timeline.evidence.records.processes}
    for name, own in timeline.evidence.host if np.mean(~starved) >= MIN_SOUND_SHARE else ():
        if hosts.get(name) == hosts.get(process) or None in (hosts.get(name), hosts.get(process)):
            # The main threads of the others spin, so their time is no sign of work.
            used = own.rises("process_cpu_ns") - own.rises("cpu_ns") * (name != FRONT_END)
            yield name, Curve.of_losses(own.times, used).between(samples.times[:-1], samples.times[1:])
