"""Its steps had more decode tokens than any CUDA graph holds. Silent where a prefill took a step beyond them."""

import math

from laggard.diagnosis.cause import Cause, Loss
from laggard.diagnosis.remedies import Either, Remedy
from laggard.records.colours import DEVICES, Look


def _size(loss: Loss) -> str:
    """A graph for this many tokens would have held all its steps."""
    if not loss.ledger:
        return ""
    tokens = loss.ledger.cost.batches.decode_tokens
    return f"{max(tokens[int(start) : math.ceil(end)].max(initial=0) for start, end in loss.stretches):.0f} tokens"


CAUSE = Cause(
    name="cuda_graph_miss",
    look=Look(DEVICES, 3),
    title="batches too large for a CUDA graph",
    story="It lost {time} to batches that no CUDA graph holds",
    about="the largest batch had {subject}",
    advice=Either(
        "raise {graph_tokens} to the largest batch", Remedy("lower {slots} until each batch fits", lowers="slots")
    ),
    follows="load",
    cost_terms=[lambda batches: batches.decode_tokens > batches.graph_tokens],
    subject=_size,
)
