"""Without steps: how much of a wait for the first token was spent in a queue."""

import numpy as np

from laggard.diagnosis.inferred.own_work import Segment
from laggard.diagnosis.inferred.traffic import Traffic
from laggard.records.rows import Request

MIN_WAIT_TOKENS = 10  # A shorter wait than this many tokens take is jitter.
MIN_AHEAD = 3
MAX_OVERTAKING = 0.2  # Of those served meanwhile. More, and they were not in one queue.
LATELY = 0.15  # Of the wait. Its prefill, which may have been slower than estimated, began within this.
FULL = 0.85  # Of the most streams that ever flowed at once.


def queued_ns(traffic: Traffic, request: Request, segment: Segment) -> float:
    if segment.kind == "queue":
        return segment.spare_ns
    token_ns = traffic.usual(request.model).token_ns
    if segment.kind not in ("head", "whole") or segment.spare_ns < max(segment.own_ns, MIN_WAIT_TOKENS * token_ns):
        return 0
    if request.clock == "none":
        return 0
    start, end = segment.start, segment.end - segment.own_ns
    waiting = traffic.gauged("waiting", start, end)
    if not np.isnan(waiting).all():
        return min(segment.spare_ns, (end - start) * float(np.mean(waiting > 0)))
    return min(segment.spare_ns, _from_turns(traffic, segment, token_ns)) if segment.kind == "head" else 0


def _from_turns(traffic: Traffic, segment: Segment, token_ns: float) -> float:
    """In a queue, those who came first are served first, one after another or as slots come free."""
    stays, start, end = traffic.stays, segment.start, segment.end
    slack = segment.own_ns + 3 * token_ns
    meanwhile = slice(np.searchsorted(stays.served, start, "right"), np.searchsorted(stays.served, end - token_ns))
    ahead = stays.came[meanwhile] <= start + token_ns
    if np.sum(~ahead) > MAX_OVERTAKING * ahead.size:
        return 0
    backlog_ns = 0.0
    if ahead.sum() >= MIN_AHEAD:
        # After a stall all are served at once, and the silence before that was no queue's.
        silence = np.diff([start, *stays.served[meanwhile], end]).max()
        backlog_ns = end - start - (silence if silence > (end - start) / 2 else 0)
    got_a_slot = traffic.serving.fell_between(end - max(2 * slack, LATELY * (end - start)), end)
    if not got_a_slot:
        return backlog_ns
    return max(backlog_ns, traffic.serving.time_at_least(FULL * traffic.serving.most, start, end))
