"""The engine's cgroup ran out of CPU quota. Silent while the throttling slows no step."""

from collections.abc import Iterator

import numpy as np

from laggard.diagnosis.arrays import Curve
from laggard.diagnosis.cause import Cause, Claim, front_end_stops
from laggard.diagnosis.evidence import Evidence, process_culprit
from laggard.diagnosis.model.starvation import smoothed
from laggard.diagnosis.model.timeline import Timeline
from laggard.records.colours import HOST, Look


def _throttled(evidence: Evidence) -> Iterator[tuple[str, Curve]]:
    for process, samples in evidence.host:
        if (rises := samples.rises("throttled_ns")).any():
            # The counter adds up all CPUs, so it can outrun the clock.
            yield process, Curve.of_losses(samples.times, np.minimum(smoothed(rises), samples.lengths))


def _holds(timeline: Timeline) -> Iterator[Claim]:
    for process, curve in _throttled(timeline.evidence):
        if timeline.depends_on(process):
            # The whole loss of a period falls on one step, so each step near it may have all of it.
            margin = np.median(np.diff(curve.times)) / 2
            yield Claim(curve.between(timeline.begin - margin, timeline.end + margin), process_culprit(process))


CAUSE = Cause(
    name="cpu_throttling",
    look=Look(HOST, 2),
    title="the CPU quota",
    story="It lost {time} while {who} was out of CPU quota",
    advice="Raise or remove the container's CPU limit, and set OMP_NUM_THREADS to fit it.",
    holds=_holds,
    stops=lambda evidence: front_end_stops(_throttled(evidence), "inferred"),
)
