"""An engine may have ranks on several hosts. Each host has its own agent and its own clock."""

from collections.abc import Iterable

from laggard.records.groups import grouped
from laggard.records.rows import PROXY, Process

MAX_SKEW_NS = 45 * 10**9  # Ranks whose clock is further from their scheduler's are not looked for.


def spread_replicas(processes: Iterable[Process]) -> list[str]:
    """Those whose processes name more than one host."""
    by_replica = grouped((each for each in processes if each.process != PROXY), lambda each: each.replica)
    return sorted(replica for replica, own in by_replica.items() if len({each.host for each in own}) > 1)
