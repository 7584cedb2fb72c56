"""It waited while other adapters had all the slots. Silent for requests without an adapter, which pass it."""

from laggard.diagnosis.cause import Cause, Loss, OwnWait
from laggard.records.colours import ROOM, Look
from laggard.records.rows import ADAPTER, Request
from laggard.records.verdicts import Culprit


def _holders(loss: Loss) -> list[Culprit]:
    waits = [source for source, _ in loss.sources if isinstance(source, OwnWait)]
    wanted = {"", loss.request.adapter, *(wait.subject for wait in waits)}

    def held_a_slot(request: Request) -> bool:
        return request.adapter not in wanted and (not loss.ledger or loss.ledger.timeline.knows(request))

    shares = loss.traffic.holders(loss.request, waits[0].start, waits[-1].end, loss.ns, held_a_slot)
    return [culprit for culprit, _ in shares if culprit]


CAUSE = Cause(
    name="lora_load",
    look=Look(ROOM, 4),
    title="a wait for a LoRA adapter's slot",
    story="It waited {time} for an adapter's slot, which was held by {who}",
    advice="Raise {adapters}, or route each adapter to replicas of its own.",
    about="the adapter needed was {subject}",
    follows="load",
    acts_on="admission",
    own_wait=ADAPTER,
    culprits=_holders,
)
