"""An engine process was stopped, or starved of CPU by nobody known. Silent for the usual run-queue wait."""

from collections.abc import Iterator

import numpy as np

from laggard.diagnosis.arrays import Curve
from laggard.diagnosis.cause import Cause, Claim, front_end_stops
from laggard.diagnosis.evidence import Evidence, process_culprit
from laggard.diagnosis.model.starvation import spells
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
    for spell in spells(timeline):
        if not spell.rival:
            yield Claim(spell.ns, process_culprit(spell.process), spell.basis)


CAUSE = Cause(
    name="host_stall",
    look=Look(HOST, 1),
    title="a stalled process",
    story="It lost {time} while {who} was stopped or had no CPU",
    advice="Look on that host for what stops or outruns the process: a profiler, a debugger, too many threads for "
    "its cores. Pin the engine to cores of its own.",
    holds=_holds,
    stops=lambda evidence: front_end_stops(_stopped(evidence)),
)
