"""What was behind a queue, or behind the prefills that stalled a request."""

import numpy as np

from laggard.diagnosis.causes import prefill_stall, prefix_cache_miss
from laggard.diagnosis.front_end import FrontEnd
from laggard.diagnosis.inferred.caching import culprit_as_name
from laggard.diagnosis.inferred.traffic import Traffic
from laggard.diagnosis.model.ledger import PREFILL, Ledger
from laggard.diagnosis.model.shares import BlameBy
from laggard.records.verdicts import Behind, Culprit

MIN_SHARE = 0.5  # Of the wait. A smaller upset did not make this queue.
MAX_AGE = 10  # In waits. A queue that has stood for longer is kept up by the load.
LEAD_STEPS = 3  # Those who arrived during an upset are counted as waiting only a few steps after it.


def queue_behind(ledger: Ledger, front_end: FrontEnd, start: float, end: float, wait_ns: float) -> Behind | None:
    """The largest upset as the queue began, for a request that waited between these positions."""
    timeline = ledger.timeline
    if wait_ns < LEAD_STEPS * ledger.shares.step_ns:
        return None
    last = min(int(np.ceil(end)), timeline.end.size) - 1
    since = max(0, int(ledger.last_empty[max(0, last - LEAD_STEPS)]) - LEAD_STEPS)
    if start - since > MAX_AGE * (end - start):
        return None
    onset = min(since + 2 * LEAD_STEPS + 1, last + 1)
    upsets = [(ns, cause.name, claim.culprit) for cause, claim, ns in ledger.was_held(ledger.between(since, onset))]
    stopped = front_end.stopped(float(timeline.begin[since]), float(timeline.end[onset - 1]), float("inf"))
    upsets += [(ns, cause.name, stop.culprit) for cause, stop, ns in stopped]
    # Prefills are always there; only one request's can be an upset. Chunked, it outlasts the onset.
    if (prefill_ns := ledger.between(since, end)[PREFILL]) >= MIN_SHARE * wait_ns:
        for culprit in ledger.shares.blame(BlameBy.PREFILL, [(since, end)], prefill_ns, None)[:1]:
            upsets.append((culprit["ms"] * 1e6, prefill_stall.CAUSE.name, culprit))
    if not upsets:
        return None
    ns, name, largest = max(upsets, key=lambda upset: upset[0])
    if ns < MIN_SHARE * wait_ns:
        return None
    ms = round(min(ns, wait_ns) / 1e6, 3)
    return {"cause": name, "ms": ms, "culprits": [{**largest, "ms": ms}] if largest else []}


def stall_behind(traffic: Traffic, culprits: list[Culprit]) -> Behind | None:
    """The prompts that held it up were long only because the cache had lost them."""
    missed: list[Culprit] = [
        {**culprit, "ms": round(culprit["ms"] * min(shares.values()), 3)}
        for culprit in culprits
        if (shares := traffic.cache_misses.get(culprit_as_name(culprit)))
    ]
    if not missed or (ms := sum(each["ms"] for each in missed)) < MIN_SHARE * sum(each["ms"] for each in culprits):
        return None
    return {"cause": prefix_cache_miss.CAUSE.name, "ms": round(ms, 3), "basis": "inferred", "culprits": missed}
