"""The same work has taken far longer for a while, and no other cause says why. Silent for work not seen before."""

from laggard.diagnosis.cause import Cause, Loss
from laggard.diagnosis.model.ledger import SlowdownClaim
from laggard.records.colours import DEVICES, Look
from laggard.runtime.units import moment


def _since(loss: Loss) -> str:
    spells = [(ns, claim.spell) for claim, ns in loss.sources if isinstance(claim, SlowdownClaim) and claim.spell]
    _, spell = max(spells)
    return f"{spell.factor:.1f} times slower since {moment(spell.since_us * 1000)}"


CAUSE = Cause(
    name="slow_steps",
    look=Look(DEVICES, 5),
    title="steps that became slower",
    story="It lost {time} to steps that became slower for no recorded reason",
    about="steps have been {subject}",
    advice="Find what changed on that replica's host or GPUs when the steps slowed, "
    "and drain or restart it if it stays slow.",
    # The slowdown is measured. That no unrecorded kind of work lies behind it is not.
    holds=lambda timeline: [SlowdownClaim(timeline.duration, {"replica": timeline.evidence.replica}, "inferred")],
    subject=_since,
)
