"""An engine's very first steps were slow for their work. Silent from then on, and for a warm first step."""

from collections.abc import Iterator

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.diagnosis.cause import Cause, Claim
from laggard.diagnosis.model.timeline import Timeline
from laggard.records.colours import WARMING_UP, Look

FIRST_STEPS = 4  # The first prefill and the first decodes each run code for the first time.


def first_steps(timeline: Timeline) -> Array:
    return np.array([step.step <= FIRST_STEPS for step in timeline.steps])


def _holds(timeline: Timeline) -> Iterator[Claim]:
    yield Claim(timeline.duration * first_steps(timeline), {"replica": timeline.evidence.replica}, "inferred")


CAUSE = Cause(
    name="cold_start",
    look=Look(WARMING_UP, 0),
    title="a cold start",
    story="It lost {time} to the first steps of replica {who}",
    advice="Send warm-up requests before a replica is marked ready.",
    holds=_holds,
)
