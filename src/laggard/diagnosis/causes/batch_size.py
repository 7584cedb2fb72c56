"""What the other members' decoding added to its steps, by the learned cost. Never more than that work explains."""

from laggard.diagnosis.cause import Cause
from laggard.diagnosis.model.cost import option_terms
from laggard.diagnosis.model.options import Option
from laggard.diagnosis.model.shares import BlameBy
from laggard.records.colours import OTHER_REQUESTS, Look

CAUSE = Cause(
    name="batch_size",
    look=Look(OTHER_REQUESTS, 1),
    title="large batches",
    story="It lost {time} to sharing its steps with {who}",
    advice="Lower {slots} to trade throughput for quicker steps, or add replicas.",
    follows="load",
    in_batch=lambda work: work.others_decode_ns,
    cost_terms=option_terms(Option.RANDOM, Option.ADAPTER),  # These are ordinary decoding.
    blames=BlameBy.DECODE,
)
