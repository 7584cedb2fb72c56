"""It waited for a slot, or for a step to end. Silent when the scheduler left it out with room to spare."""

from collections.abc import Iterator
from operator import itemgetter

import numpy as np

from laggard.diagnosis.cause import NO_TOKENS, Breakdown, Cause, Claim, Finder, Found, Loss, Words, from_segment
from laggard.diagnosis.causes import prefill_stall
from laggard.diagnosis.inferred.model_queues import ModelQueues
from laggard.diagnosis.inferred.traffic import Traffic
from laggard.diagnosis.inferred.waits import queued_ns
from laggard.diagnosis.model.ledger import PREFILL
from laggard.diagnosis.model.shares import BlameBy
from laggard.diagnosis.remedies import IF_ROOM, LAST_RESORT, Either, Remedy
from laggard.records.colours import ROOM, Look
from laggard.records.verdicts import Behind, Culprit

MIN_SHARE_BEHIND = 0.5  # Of the wait. A smaller upset did not make this queue.
MAX_AGE = 10  # In waits. A queue that has stood for longer is kept up by the load.
LEAD_STEPS = 3  # Those who arrived during an upset are counted as waiting only a few steps after it.
IDLE = "nothing running"
MAX_BUSY_SHARE = 0.2  # Of a wait, for its model to count as idle.
_OTHERWISE = LAST_RESORT, "rate-limit a tenant that bursts"


def _infers(traffic: Traffic) -> Finder:
    queues = ModelQueues(traffic)

    def find(breakdown: Breakdown) -> Iterator[Found]:
        request = breakdown.request
        for segment in breakdown.segments:
            if (ns := queued_ns(traffic, request, segment)) <= 0:
                continue
            wait, queue = (segment.start, segment.end), queues.of(request)
            is_idle = queue and queue.busy_ns(*wait) <= MAX_BUSY_SHARE * (segment.end - segment.start)
            holders = traffic.holders(request, *wait, ns, queue.holds if queue else None)
            shares = [(Culprit(), ns)] if is_idle else holders
            subject = ": ".join(filter(None, (IDLE if is_idle else "", request.ensemble_step)))
            yield from (found._replace(subject=subject) for found in from_segment(segment, shares))

    return find


def _behind(loss: Loss) -> Behind | None:
    """The largest upset as the queue began."""
    if not (ledger := loss.ledger):
        return None
    (start, _), (_, end), wait_ns = loss.stretches[0], loss.stretches[-1], loss.ns
    timeline = ledger.timeline
    if wait_ns < LEAD_STEPS * ledger.shares.step_ns:
        return None
    last = min(int(np.ceil(end)), timeline.end.size) - 1
    since = max(0, int(ledger.last_empty[max(0, last - LEAD_STEPS)]) - LEAD_STEPS)
    if start - since > MAX_AGE * (end - start):
        return None
    onset = min(since + 2 * LEAD_STEPS + 1, last + 1)
    sums = ledger.between(np.array([since, since]), np.array([onset, end]))
    held = [(cause, claim.culprit, ns[0]) for cause, claim, ns in ledger.was_held(sums)]
    stopped = loss.front_end.stopped(timeline.begin[since], timeline.end[onset - 1], np.inf)
    held += [(cause, stop.culprit, ns) for cause, stop, ns in stopped]
    upsets = [(float(ns), cause.name, culprit) for cause, culprit, ns in held]
    # Prefills are always there; only one request's can be an upset. Chunked, it outlasts the onset.
    if (prefill_ns := float(sums[PREFILL, 1])) >= MIN_SHARE_BEHIND * wait_ns:
        for culprit in ledger.shares.largest_prefill(prefill_ns, since, end):
            upsets.append((culprit["ms"] * 1e6, prefill_stall.CAUSE.name, culprit))
    if not upsets:
        return None
    ns, name, largest = max(upsets, key=itemgetter(0))
    if ns < MIN_SHARE_BEHIND * wait_ns:
        return None
    ms = round(min(ns, wait_ns) / 1e6, 3)
    return {"cause": name, "ms": ms, "culprits": [{**largest, "ms": ms}] if largest else []}


CAUSE = Cause(
    name="queueing",
    look=Look(ROOM, 0),
    title="queueing",
    story="It queued for {time} behind {who}",
    advice=Either(Remedy(f"raise {{slots}}{IF_ROOM}", raises="slots"), *_OTHERWISE),
    advice_on={
        "triton": Either(
            "in the model's config.pbtxt, raise the count of instances in {instances} if the hardware has room",
            Remedy("turn on {batching} and raise {slots}", raises="slots", fits=lambda it: not it.is_set("batching")),
            Remedy("raise {slots}", raises="slots", fits=lambda it: it.is_set("batching")),
            LAST_RESORT,
            "rate-limit a client that bursts",
        ),
        "llama.cpp": Either(
            Remedy("give it more slots with {slots} and raise {kv_memory}, which they share", raises="slots"),
            *_OTHERWISE,
        ),
        NO_TOKENS: Either(Remedy("raise {slots}", raises="slots"), *_OTHERWISE),
    },
    variants={
        IDLE: Words(
            "It queued for {time} while no other request was seen to run on its model, as when a batch waits to fill",
            "Lower {batch_delay}: requests waited while no other was seen to run on their model. "
            "If only a sample of requests is traced, trace them all first, since the others may have kept it busy.",
        )
    },
    about="the queue was that of the ensemble's model {subject}",
    follows="load",
    acts_on="admission",
    waits=lambda limits: [
        Claim(np.where(limits.left_out, limits.time, limits.work) * (limits.slots_full | limits.tokens_spent)),
        Claim(limits.work * ~limits.left_out, brief=True),
    ],
    infers=_infers,
    behind=_behind,
    blames=BlameBy.ENGINE_TIME,
)
