"""Python's garbage collector ran. Silent for a collection that async scheduling hid behind a step."""

from laggard.diagnosis.cause import Cause, front_end_stops, timed_pauses
from laggard.records.colours import HOST, Look

CAUSE = Cause(
    name="gc_pause",
    look=Look(HOST, 0),
    acts_on="front_end",
    title="a garbage collection",
    story="It stood still for {time} while {who} collected garbage",
    advice="Find what makes long-lived objects after start-up ({gc_log} logs each collection), "
    "or call gc.freeze() after warm-up.",
    holds=lambda timeline: timed_pauses(timeline, timeline.evidence.pauses("gc")),
    stops=lambda evidence: front_end_stops(evidence.pauses("gc").items()),
)
