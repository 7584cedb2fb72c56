"""Which ranks launch their steps late, by their hosts' clocks alone. On a GPU no more is timed by default."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from laggard.diagnosis.arrays import Array, spread
from laggard.diagnosis.model.ranks import LEFT_TO_THE_GPU, MIN_LAG, median_peer, near_sum, waited_for
from laggard.diagnosis.model.timeline import Timeline
from laggard.records.engines import SCHEDULER, rank_of
from laggard.records.groups import grouped

TIMES_NOISE = 4
# Any rank is late now and then. Within one of these numbers of steps, a slow one is late this many times more than
# some multiple of its peers' count, and for this share of the time.
WIDTHS = (45, 225, 1125)
MIN_LATE, TIMES_PEERS, MIN_SHARE = 5, 3, 0.02
JITTER = 0.5  # Of its peers' time. A launch without a graph is long, and varies as much more.
PROMPTEST = 0.02  # The share of a host's launches that shows its clock.


class LateRank(NamedTuple):
    column: int
    most_ns: Array  # For each tick, what it may have cost.
    sure_ns: Array  # The part for which the GPUs had nothing to run.


def late_ranks(timeline: Timeline, group: list[int]) -> Iterator[LateRank]:
    """`group` has the columns of ranks that are peers. Steps whose collectives were timed tell more than this can."""
    ranks = timeline.ranks
    seen = np.all(~np.isnan(ranks.start[:, group]), axis=1) & np.any(np.isnan(ranks.collective[:, group]), axis=1)
    if len(group) < 2 or seen.sum() < MIN_LATE:
        return
    cells = np.ix_(seen, group)
    start, end, duration = ranks.start[cells], ranks.end[cells], timeline.duration[seen, None]
    hosts = _hosts(timeline, group, start - timeline.start[seen, None])
    offsets = _offsets(hosts, start - timeline.start[seen, None])

    def into_tick(times: Array) -> Array:
        """With async scheduling, what a host does while the step before still runs costs nothing."""
        return np.asarray(np.clip(times - offsets - timeline.begin[seen, None], 0, duration))

    began, launched = into_tick(start), into_tick(end)
    # An eager launch feeds the GPU as it goes, so a longer one need not make it wait.
    is_eager = (timeline.evidence.settings.value("eager") or "").lower() not in ("", "false")
    replayed = (launched.max(axis=1) < (1 - LEFT_TO_THE_GPU) * duration[:, 0]) & (not is_eager)
    most, sure = np.zeros((2, len(group), timeline.duration.size))
    for times, is_sure in ((began, True), (launched, replayed)):
        slow = _late(times, duration)
        for place, ns in waited_for(times, slow):
            # Only beside a sound rank of its own host is it certain that its clock was not set meanwhile.
            beside = ~slow[:, [host == hosts[place] for host in hosts]].all(axis=1)
            most[place, seen] = np.maximum(most[place, seen], ns)
            sure[place, seen] = np.maximum(sure[place, seen], ns * is_sure * beside)
    for place in np.flatnonzero(most.any(axis=1)).tolist():
        # A later stage has its step long before the stages in front of it are done.
        yield LateRank(group[place], most[place], sure[place] * (len(ranks.peer_groups) == 1))


def _hosts(timeline: Timeline, group: list[int], delays: Array) -> list[str]:
    """Each rank's, or "" for the scheduler's. One that begins steps before they are scheduled is on another."""
    processes = timeline.evidence.records.processes
    home = {each.host for each in processes if each.process == SCHEDULER}
    named = {rank_of(each.process): each.host for each in processes if each.host not in home}
    numbers, early = [timeline.ranks.numbers[column] for column in group], np.quantile(delays, PROMPTEST, axis=0) < 0
    return [named.get(number) or str(number) * int(is_early) for number, is_early in zip(numbers, early, strict=True)]


def _offsets(hosts: list[str], delays: Array) -> Array:
    """Every host is taken to be equally prompt at its best. So one that is always late is not seen to be."""
    places = grouped(range(len(hosts)), hosts.__getitem__)
    best = {host: float(np.quantile(delays[:, own].min(axis=1), PROMPTEST)) for host, own in places.items()}
    return np.array([best[host] - best.get("", 0) for host in hosts])


def _late(times: Array, duration: Array) -> Array:
    """For each step and rank, whether it was late then, and is so far more often than its peers."""
    lag = times - median_peer(times)
    noise = np.median([spread(np.diff(own)) for own in lag.T]) / np.sqrt(2)
    least = max(TIMES_NOISE * noise, MIN_LAG * np.median(duration))
    least = np.maximum(least, JITTER * median_peer(times))
    late, proven = lag > least, np.zeros(lag.shape, dtype=bool)
    for width in WIDTHS if late.sum() >= MIN_LATE else ():
        counts = near_sum(late, width)
        often = counts >= MIN_LATE + TIMES_PEERS * median_peer(counts)
        proven |= often & (near_sum(lag * late, width) >= MIN_SHARE * near_sum(duration, width))
    return np.asarray(proven & (lag > least / 2))
