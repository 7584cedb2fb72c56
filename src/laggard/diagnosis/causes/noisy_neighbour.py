"""Another process, or one of the engine's own, took its CPU or shared its GPU. Silent while it slows no step."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from laggard.diagnosis.arrays import Curve
from laggard.diagnosis.cause import Cause, Claim, Words
from laggard.diagnosis.causes import cold_start, grammar_compile
from laggard.diagnosis.model.starvation import MAX_RIVALS, spells
from laggard.diagnosis.model.timeline import Timeline
from laggard.records.colours import HOST, Look
from laggard.records.verdicts import Culprit

OWN_PROCESS, GPU = "own process", "gpu"


def _on_cpus(timeline: Timeline) -> Iterator[Claim]:
    # In its first steps an engine's own processes compile and load, and take the CPU from each other to do so.
    own, warm = {name for name, _ in timeline.evidence.host}, ~cold_start.first_steps(timeline)
    for spell in (each for each in spells(timeline) if each.rival):
        culprit: Culprit = {"process": spell.rival}
        rank = timeline.rank_in(spell.process)
        if len(timeline.ranks.numbers) > 1 and spell.rival not in own and rank is not None:
            culprit["rank"] = rank  # Where it ran.
        counts = warm | (spell.rival not in own)
        counts &= ~grammar_compile.explains(timeline, spell)
        yield spell.claim(culprit, counts, OWN_PROCESS if spell.rival in own else "")


def _on_gpus(timeline: Timeline) -> Iterator[Claim]:
    processes = timeline.evidence.records.processes
    for uuid in sorted(timeline.evidence.gpus.keys() & timeline.ranks.gpus.values()):
        samples, hosts = timeline.evidence.gpus[uuid], {each.host for each in processes if each.gpu == uuid}
        own = {each.pid for each in processes if each.host in hosts or not hosts}  # A pid means one host's process.
        pids, reading = samples.rows.items("pids").ints(None), samples.rows.row_of_items("pids")
        if own.issuperset(pids.tolist()):
            continue
        is_own = np.isin(pids, list(filter(None, own)))
        # NVML may number processes as another namespace does. Unless it shows the engine's, all could be its own.
        is_stranger = ~is_own & (np.bincount(reading, is_own) > 0)[reading]
        # One that is always there is no reason for some steps to be slower than others.
        visits = Counter(
            pid for _, pid in sorted({*zip(reading[is_stranger].tolist(), pids[is_stranger].tolist(), strict=True)})
        )
        for pid in [pid for pid, count in visits.most_common() if count < samples.times.size][:MAX_RIVALS]:
            is_there = np.bincount(reading, is_stranger & (pids == pid), samples.times.size) > 0
            losses = samples.lengths * is_there[1:]
            present = timeline.within(Curve.of_losses(samples.times, losses))
            yield Claim(present, {"process": f"pid {pid}", "gpu": uuid}, "inferred", subject=GPU)


CAUSE = Cause(
    name="noisy_neighbour",
    look=Look(HOST, 3),
    title="another process on the same hardware",
    story="It lost {time} waiting for a CPU that {who} was using",
    advice="Move that process to other cores or another host, or give the engine cores of its own.",
    variants={
        OWN_PROCESS: Words(
            "It lost {time} waiting for a CPU that the engine's own process {who} was using",
            "The engine's processes take the CPU from each other. Give it more cores, or bind each worker to its own.",
        ),
        GPU: Words(
            "It lost {time} while {who} shared its GPU",
            "Move that process to another GPU, or give the engine a MIG slice of its own.",
        ),
    },
    holds=lambda timeline: [*_on_cpus(timeline), *_on_gpus(timeline)],
)
