"""What other requests' sampling options added to its steps. Silent for its own options, and for those that all use."""

from laggard.diagnosis.cause import Cause, Claim
from laggard.diagnosis.model.cost import OptionTerm, option_terms
from laggard.diagnosis.model.options import Option
from laggard.diagnosis.model.shares import BlameBy
from laggard.records.colours import OTHER_REQUESTS, Look

CAUSE = Cause(
    name="sampling_cost",
    look=Look(OTHER_REQUESTS, 3),
    title="another request's sampling options",
    story="It lost {time} to the sampling options of {who}",
    advice="Lower {max_logprobs} and {max_n}, or send requests with penalties or logprobs to replicas of their own.",
    advice_on={"sglang": "Send requests with penalties or logprobs to replicas of their own."},
    follows="load",
    waits=lambda limits: [Claim(limits.options * ~limits.left_out, brief=True)],
    cost_terms=[
        *option_terms(Option.TRUNCATION, Option.PENALTIES, Option.LOGPROBS, Option.FILTER, Option.SEED),
        OptionTerm(Option.PROMPT_LOGPROBS, "asker"),
    ],
    blames=BlameBy.OPTIONS,
)
