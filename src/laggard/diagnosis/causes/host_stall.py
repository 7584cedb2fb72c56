"""An engine process was stopped. Silent for one that waited for a CPU, or that no step depended on."""

from collections.abc import Iterator

import numpy as np

from laggard.diagnosis.arrays import Curve
from laggard.diagnosis.cause import Cause, Claim, front_end_stops
from laggard.diagnosis.evidence import Evidence, process_culprit
from laggard.diagnosis.model.timeline import Timeline
from laggard.records.colours import HOST, Look


def _stopped(evidence: Evidence) -> Iterator[tuple[str, Curve]]:
    """A stop reaches, at most, from the sample before the first that saw it to the one after the last."""
    for process, samples in evidence.host:
        seen = np.array([getattr(row, "state", "") == "T" for row in samples.rows])
        if seen.any():
            yield process, Curve.of_losses(samples.times, np.diff(samples.times) * (seen[:-1] | seen[1:]))


def _holds(timeline: Timeline) -> Iterator[Claim]:
    for process, curve in _stopped(timeline.evidence):
        if timeline.depends_on(process):
            yield Claim(timeline.within(curve), process_culprit(process))


CAUSE = Cause(
    name="host_stall",
    look=Look(HOST, 1),
    title="a stopped process",
    story="It lost {time} while {who} was stopped",
    advice="Look on that host for what stops the process: a profiler, a debugger, a checkpoint or a SIGSTOP.",
    holds=_holds,
    stops=lambda evidence: front_end_stops(_stopped(evidence)),
)
