"""It waited for cache blocks, with slots and tokens to spare. Silent when a full cache keeps nobody out."""

from collections.abc import Iterator

from laggard.diagnosis.causes.base import Cause, Claim
from laggard.diagnosis.crowd import By
from laggard.diagnosis.limits import Limits

FULL = 0.8
HALF_FULL = 0.5  # A long prompt at the head of the queue may not fit even then.


def _waits(limits: Limits) -> Iterator[Claim]:
    no_other_reason = limits.left_out & ~limits.slots_full & ~limits.tokens_spent
    yield Claim(limits.work * (no_other_reason & (limits.kv_usage >= FULL)))
    yield Claim(limits.work * (no_other_reason & (limits.kv_usage >= HALF_FULL)), basis="inferred")


CAUSE = Cause(
    name="kv_full",
    title="a full KV cache",
    story="It waited {time} for room in the KV cache, which was held by {who}",
    advice="Give the cache more room with {--gpu-memory-utilization}, cap long generations, or add replicas.",
    follows="load",
    waits=_waits,
    blames=By.CACHE,
)
