"""It was evicted from the KV cache: its wait to come back, and its prefill done again. Silent for those who stayed."""

from laggard.diagnosis.causes.base import Cause
from laggard.diagnosis.crowd import By

CAUSE = Cause(
    name="preemption",
    title="eviction from the KV cache",
    story="It lost {time} to being evicted from the KV cache, which was held by {who}",
    advice="Give the cache more room with {--gpu-memory-utilization}, or admit fewer with {--max-num-seqs}.",
    follows="load",
    blames=By.CACHE,
)
