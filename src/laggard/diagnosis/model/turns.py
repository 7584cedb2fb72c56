"""The steps that a request sat out although it had been admitted.

Where a step either reads prompts or decodes, as in SGLang, that is how another request's prefill stalls it. In any
engine it is also the time after its last step, until the scheduler has launched the next and takes in the result.
"""

import math

from laggard.diagnosis.model.runs import Run
from laggard.diagnosis.model.timeline import Timeline


def sits_out_until(runs: list[Run], sequences: list[str], timeline: Timeline) -> dict[int, float]:
    """By a run's index: the position until which its sequence then had a place but no turn. `runs` are in order."""
    latest, until = dict[str, Run](), dict[int, float]()

    def note(run: Run, back: float) -> None:
        evictions = (tick for tick in timeline.runs.preempted.get(run.sequence, ()) if tick > run.first)
        until[run.index] = max(run.stop, min([back, *evictions]))

    for run in runs:
        # In a pipeline, a turn comes only once in as many steps as there are stages.
        if (before := latest.get(run.sequence)) and run.first - before.stop >= timeline.stages:
            note(before, run.first)
        latest[run.sequence] = run
    if len(latest) == len(sequences) and timeline.stages == 1:
        note(max(latest.values(), key=lambda run: run.stop), math.inf)
    return until
