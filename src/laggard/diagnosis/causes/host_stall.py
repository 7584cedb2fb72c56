"""An engine process was stopped, or starved of CPU by nobody known. Silent for one that no step depended on."""

from collections.abc import Iterator

from laggard.diagnosis.arrays import Curve
from laggard.diagnosis.cause import Cause, Claim, Words, front_end_stops
from laggard.diagnosis.causes import cold_start, grammar_compile
from laggard.diagnosis.evidence import Evidence, process_culprit
from laggard.diagnosis.model.starvation import spells
from laggard.diagnosis.model.timeline import Timeline
from laggard.records.colours import HOST, Look

STOPPED, STARVED = "stopped", "starved"


def _stopped(evidence: Evidence) -> Iterator[tuple[str, Curve]]:
    """A stop reaches, at most, from the sample before the first that saw it to the one after the last."""
    for process, samples in evidence.host:
        seen = samples.rows.equal("state", "T")
        if seen.any():
            yield process, Curve.of_losses(samples.times, samples.lengths * (seen[:-1] | seen[1:]))


def _holds(timeline: Timeline) -> Iterator[Claim]:
    for process, curve in _stopped(timeline.evidence):
        if timeline.depends_on(process):
            yield Claim(timeline.within(curve), process_culprit(process), subject=STOPPED)
    for spell in (each for each in spells(timeline) if not each.rival):
        counts = ~cold_start.first_steps(timeline) & ~grammar_compile.explains(timeline, spell)
        yield spell.claim(process_culprit(spell.process), counts, STARVED)


CAUSE = Cause(
    name="host_stall",
    look=Look(HOST, 1),
    title="a process that could not run",
    story="It lost {time} while {who} could not run",
    advice="Look on that host for what stops the process or takes its CPU, and give the engine cores of its own.",
    variants={
        STOPPED: Words(
            "It lost {time} while {who} was stopped",
            "Look on that host for what stops the process: a profiler, a debugger, a checkpoint or a SIGSTOP.",
        ),
        STARVED: Words(
            "It lost {time} while {who} waited for a CPU, and nothing shows who had it",
            "The process waited for a CPU. Look on that host for other containers, or for more threads than cores, "
            "and give the engine cores of its own.",
        ),
    },
    holds=_holds,
    stops=lambda evidence: front_end_stops(_stopped(evidence), subject=STOPPED),
)
