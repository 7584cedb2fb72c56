"""An engine may have ranks on several hosts. Each host has its own agent and its own clock."""

from collections.abc import Iterable
from typing import NamedTuple

from laggard.records.groups import grouped
from laggard.records.rows import PROXY, Process

MAX_SKEW_NS = 45 * 10**9  # Ranks whose clock is further from their scheduler's are not looked for.


class Ahead(NamedTuple):
    """How far a rank's clock may be ahead of its scheduler's."""

    least_ns: int
    most_ns: int

    @property
    def may_be_zero(self) -> bool:
        return self.least_ns <= 0 <= self.most_ns


def clock_ahead(rank_start_ns: int, step_start_ns: int, step_end_ns: int) -> Ahead | None:
    """A rank begins its part of a step after the scheduler began that step, and before the step ends.

    None if they are so far apart that the rank's row is taken to be of another step.
    """
    ahead = Ahead(rank_start_ns - step_end_ns, rank_start_ns - step_start_ns)
    return ahead if abs(ahead.most_ns) <= MAX_SKEW_NS else None


def spread_replicas(processes: Iterable[Process]) -> list[str]:
    """Those whose processes name more than one host."""
    by_replica = grouped((each for each in processes if each.process != PROXY), lambda each: each.replica)
    return sorted(replica for replica, own in by_replica.items() if len({each.host for each in own}) > 1)
