"""Which evidence a verdict needs.

Live verdicts are made for one slot of time after another, each from the evidence that these constants mark out. So a
verdict depends on the stored rows, and not on when or in what order they came.
"""

from collections.abc import Iterable

from laggard.records.summary import TimeRange
from laggard.records.times import DAY, MINUTE, SECOND

CONTEXT_NS = 10 * SECOND  # A backlog or a lagging rank may have begun before the request did.
MAX_LOOK_BACK_NS = 15 * MINUTE  # The earlier part of a longer request is unexplained.


SLOT_NS = 3 * SECOND  # A request belongs to the slot in which it ended.
AFTER_NS = SECOND // 2  # The evidence goes on for this long after the slot.
LATER_NS = 10 * MINUTE  # Who shared the engine may have ended this much later. Heartbeats list those that took longer.
LISTED_WITHIN_NS = 3 * SECOND  # A heartbeat lists a running request at least this often.
UNLISTED_NS = 3 * SECOND // 2  # One that is younger than this may be listed only by the next heartbeat.
HISTORY_REQUESTS, HISTORY_NS = 300, DAY  # Earlier requests, which show what is usual.
HISTORY_SLOTS = 60  # Earlier slots, whose steps show what a step costs.
GPU_HISTORY_NS = 10 * MINUTE
WAITED_SHARE = 0.1  # Of its time. If a request waited so long, the other replicas' requests are evidence too.
MAX_OTHERS = 20_000  # Unless there are more of them than this, or would be at the slot's rate.


def slot_of(t_ns: int) -> int:
    return t_ns - t_ns % SLOT_NS


def evidence_range(ends: TimeRange, first_start_ns: int) -> TimeRange:
    """For the requests that ended in a slot, given the earliest start among them."""
    look_back_ns = min(max(0, ends.start_ns - first_start_ns), MAX_LOOK_BACK_NS)
    return ends.widened(look_back_ns + CONTEXT_NS, AFTER_NS)


def hull(ranges: Iterable[TimeRange]) -> TimeRange:
    starts, ends = zip(*ranges, strict=True)
    return TimeRange(min(starts), max(ends))


def described_range(time: TimeRange) -> TimeRange:
    """Where to look for `processes`: each is described only every 10 s."""
    return time.widened(MINUTE, LATER_NS)
