"""It waited for a slot, or for a step to end. Silent when the scheduler left it out with room to spare."""

from laggard.diagnosis.causes.base import Cause, Claim
from laggard.diagnosis.crowd import By

CAUSE = Cause(
    name="queueing",
    title="queueing",
    story="It queued for {time} behind {who}",
    advice="Raise {--max-num-seqs} if the KV cache has room, add replicas, or rate-limit a tenant that bursts.",
    follows="load",
    waits=lambda limits: [
        Claim(limits.work * (limits.slots_full | limits.tokens_spent)),
        Claim(limits.work * ~limits.left_out, brief=True),
    ],
    blames=By.ENGINE_TIME,
)
