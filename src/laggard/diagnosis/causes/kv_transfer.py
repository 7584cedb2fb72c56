"""It waited for KV that a connector was fetching. Silent for the others, who run meanwhile."""

from collections import defaultdict

from laggard.diagnosis.cause import Cause, Loss, Words
from laggard.diagnosis.own_waits import lasted_until_a_step
from laggard.records.colours import ROOM, Look
from laggard.records.rows import BLOCKS, OTHER, REMOTE_KV, WIRE

NEXT_STEP = "step"


def _most_of_it(loss: Loss) -> str:
    evidence, by_subject = loss.traffic.evidence, defaultdict[str, float](float)
    for source, ns in loss.sources:
        by_subject[source.subject] += ns
    if known := next((subject for subject, ns in by_subject.items() if subject and ns > loss.ns / 2), ""):
        return known
    waits = [wait for name in loss.request.sequences for wait in evidence.waits.get(name, ()) if wait.kind == REMOTE_KV]
    longest = max(waits, key=lambda wait: wait.end_ns - wait.start_ns)
    if lasted_until_a_step(longest.start_ns, longest.end_ns, evidence):
        return NEXT_STEP
    return OTHER if any(by_subject) else ""  # With "", the largest part's subject would be taken for the whole.


CAUSE = Cause(
    name="kv_transfer",
    look=Look(ROOM, 5),
    title="a KV cache transfer",
    story="It waited {time} for a connector to fetch its KV cache",
    advice="Check the link to the prefill replica or the KV store, and that the connector uses RDMA. "
    "Warm up each pair of replicas.",
    variants={
        WIRE: Words(
            "It waited {time} for its KV cache, which was on the wire for most of that",
            "Check the link to the prefill replica, and that the connector uses RDMA and not TCP.",
        ),
        BLOCKS: Words(
            "It waited {time} to hand over its KV cache, mostly until the decode engine had blocks for it",
            "The link is not at fault. Add decode replicas, or raise {kv_memory} on them if it leaves memory unused.",
        ),
        NEXT_STEP: Words(
            "It waited {time} for its KV cache, whose arrival a busy engine sees only between steps",
            "The transfer ended within a step or two, so a faster link would gain little. "
            "Shorten the decode engine's steps, or add decode replicas.",
        ),
    },
    acts_on="admission",
    own_wait=REMOTE_KV,
    subject=_most_of_it,
)
