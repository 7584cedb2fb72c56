"""Other requests' prefills lengthened its steps or took the token budget. Silent for its own prefill."""

from laggard.diagnosis.causes.base import Cause, Claim
from laggard.diagnosis.crowd import By

CAUSE = Cause(
    name="prefill_stall",
    title="another request's prefill",
    story="It stood still for {time} during the prefill of {who}",
    advice="Set {--long-prefill-token-threshold} to a small part of {--max-num-batched-tokens}, so that a long prompt "
    "leaves room in each step, or send long prompts to replicas of their own.",
    follows="load",
    waits=lambda limits: [
        Claim(limits.prefill * (~limits.slots_full & (limits.left_out | limits.tokens_spent))),
        Claim(limits.prefill * ~limits.slots_full, brief=True),
    ],
    blames=By.PREFILL,
)
