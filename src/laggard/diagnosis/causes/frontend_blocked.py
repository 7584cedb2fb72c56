"""The API server's event loop was blocked. Silent for a block that the engine's work on the request outlasted."""

from laggard.diagnosis.cause import Cause, Stop
from laggard.diagnosis.evidence import process_culprit
from laggard.records.colours import HOST, Look

CAUSE = Cause(
    name="frontend_blocked",
    look=Look(HOST, 4),
    acts_on="front_end",
    title="a blocked front end",
    story="It waited {time} while the event loop of {who} was blocked",
    advice="Raise {front_ends}, and look for huge prompts, images or middleware that block the loop.",
    stops=lambda evidence: [Stop(process_culprit(name), curve) for name, curve in evidence.pauses("loop_lag").items()],
)
