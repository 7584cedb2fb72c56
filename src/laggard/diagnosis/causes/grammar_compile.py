"""It waited for its grammar, or its steps were slow while another request's was compiled in the scheduler's process.

The compiler's threads take the workers' CPUs, or hold the GIL, which shows in no run queue. Silent for neighbours
whose steps kept their pace.
"""

from collections.abc import Iterator

import numpy as np

from laggard.diagnosis.arrays import Array, Curve
from laggard.diagnosis.cause import Cause, Claim, Loss, OwnWait
from laggard.diagnosis.evidence import Evidence
from laggard.diagnosis.model.ledger import MeasuredClaim
from laggard.diagnosis.model.shares import request_culprit
from laggard.diagnosis.model.starvation import Spell, schedulers_part, spells
from laggard.diagnosis.model.timeline import Timeline
from laggard.diagnosis.own_waits import LONG_NS, STEPS_TO_NOTICE
from laggard.records.colours import WARMING_UP, Look
from laggard.records.engines import SCHEDULER
from laggard.records.rows import GRAMMAR, Wait
from laggard.records.verdicts import Culprit

MAX_COMPILES = 16  # Each takes columns as long as the recording.
MIN_CORES = 0.1  # In a real compile, the scheduler's other threads use this many more than usual.


def _compiles(timeline: Timeline) -> list[tuple[Wait, Array]]:
    """The longest, each with its share of each tick."""
    evidence = timeline.evidence
    waits = [wait for own in evidence.waits.values() for wait in own if wait.kind == GRAMMAR]
    longest, found = sorted(waits, key=lambda wait: wait.start_ns - wait.end_ns)[:MAX_COMPILES], []
    for wait in (each for each in longest if each.end_ns - each.start_ns >= LONG_NS and _was_work(each, evidence)):
        curve = Curve.of_intervals(evidence.times([wait.start_ns]), evidence.times([wait.end_ns]))
        found.append((wait, timeline.within(curve) / np.maximum(timeline.duration, 1)))
    return found


def _was_work(wait: Wait, evidence: Evidence) -> bool:
    """Even a cached grammar is waited for until the next step, and a slow step makes that long."""
    start, end = evidence.times([wait.start_ns, wait.end_ns])
    cores = []
    for name, samples in evidence.host:
        if (
            name == SCHEDULER
            and samples.rises("process_cpu_ns").any()
            and samples.times[0] < end
            and start < samples.times[-1]
        ):
            used, lengths = samples.rises("process_cpu_ns") - samples.rises("cpu_ns"), samples.lengths
            usual = np.quantile(used / np.maximum(lengths, 1), 0.25)
            cores.append(Curve.of_losses(samples.times, used).between(start, end) / (end - start) - max(usual, 0))
    if cores:
        return bool(max(cores) >= MIN_CORES)
    return len(evidence.steps_begun(wait.start_ns, wait.end_ns)) > STEPS_TO_NOTICE + 1


def explains(timeline: Timeline, spell: Spell) -> Array:
    """The ticks in which this wait for a CPU is a compile's doing."""
    compiles = _compiles(timeline) if spell.rival in (SCHEDULER, "") else []
    return np.asarray(sum((share for _, share in compiles), np.zeros(spell.ns.size)) > 0)


def _holds(timeline: Timeline) -> Iterator[Claim]:
    if not (compiles := _compiles(timeline)):
        return
    own = [spell for spell in spells(timeline) if spell.rival in (SCHEDULER, "")]
    none, for_the_gil = np.zeros(timeline.duration.size), schedulers_part(timeline)
    most = np.max([none, *(spell.ns for spell in own)], axis=0)
    sure = np.max([none, *(spell.sure_ns for spell in own)], axis=0)
    for wait, share in compiles:
        # That it was this compile, and no other thread of that process, is only likely.
        culprit = request_culprit(timeline.evidence.request_of(wait.sequence), 0)
        ns = np.maximum(most * (share > 0), for_the_gil * share)
        yield MeasuredClaim(ns, culprit, "inferred", subject=wait.subject, sure_ns=sure * (share > 0))


def _culprits(loss: Loss) -> list[Culprit]:
    own_ns = sum(ns for source, ns in loss.sources if isinstance(source, OwnWait))
    others = [each for each in loss.culprits if each.get("request") != loss.request.id]
    own_ns += sum(each["ms"] * 1e6 for each in loss.culprits if each not in others)
    itself = [request_culprit(loss.request, own_ns)] if own_ns else []
    return sorted(itself + others, key=lambda each: -each["ms"])


CAUSE = Cause(
    name="grammar_compile",
    look=Look(WARMING_UP, 2),
    title="grammar compilation",
    story="It lost {time} while the engine compiled the grammar of {who}",
    advice="Reuse a few schemas and send each once at start-up. Flatten deeply nested schemas and drop their "
    "patterns and bounds, or try another {grammar_backend}.",
    about="the schema's hash was {subject}",
    own_wait=GRAMMAR,
    holds=_holds,
    culprits=_culprits,
)
