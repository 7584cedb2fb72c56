"""An engine loaded its model, or its first steps were slow for their work. Silent for a warm first step and later."""

from collections.abc import Iterator

from laggard.diagnosis.arrays import Array
from laggard.diagnosis.cause import Cause, Claim, Words
from laggard.diagnosis.model.timeline import Timeline
from laggard.records.colours import WARMING_UP, Look
from laggard.records.rows import MODEL_LOAD

FIRST_STEPS = 4  # The first prefill and the first decodes each run code for the first time.


def first_steps(timeline: Timeline) -> Array:
    return timeline.numbers <= FIRST_STEPS


def _holds(timeline: Timeline) -> Iterator[Claim]:
    yield Claim(timeline.duration * first_steps(timeline), {"replica": timeline.evidence.replica}, "inferred")


CAUSE = Cause(
    name="cold_start",
    look=Look(WARMING_UP, 0),
    title="a cold start",
    story="It lost {time} to the first steps of replica {who}",
    advice="Send warm-up requests before a replica is marked ready.",
    variants={
        MODEL_LOAD: Words(
            "It waited {time} for the model to be loaded",
            "Load the model before requests come, and keep it in memory (in Ollama, with keep_alive).",
        )
    },
    holds=_holds,
    own_wait=MODEL_LOAD,
)
