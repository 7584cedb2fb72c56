"""A named outside process took the engine's CPU or shared its GPU. Silent while it slows no step."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from laggard.diagnosis.arrays import Curve
from laggard.diagnosis.cause import Cause, Claim
from laggard.diagnosis.model.starvation import MAX_RIVALS, spells
from laggard.diagnosis.model.timeline import Timeline
from laggard.records.colours import HOST, Look


def _holds(timeline: Timeline) -> Iterator[Claim]:
    yield from (Claim(spell.ns, {"process": spell.rival}, spell.basis) for spell in spells(timeline) if spell.rival)
    processes = timeline.evidence.records.processes
    for uuid in sorted(timeline.evidence.gpus.keys() & timeline.ranks.gpus.values()):
        samples, hosts = timeline.evidence.gpus[uuid], {each.host for each in processes if each.gpu == uuid}
        own = {each.pid for each in processes if each.host in hosts or not hosts}  # A pid means one host's process.
        listed = [set(getattr(row, "pids", ())) for row in samples.rows]
        # NVML may number processes as another namespace does. Unless it shows the engine's, all could be its own.
        strangers = [pids - own if pids & own else set() for pids in listed]
        # One that is always there is no reason for some steps to be slower than others.
        visits = Counter(pid for pids in strangers for pid in sorted(pids))
        for pid in [pid for pid, count in visits.most_common() if count < len(strangers)][:MAX_RIVALS]:
            losses = np.diff(samples.times) * [pid in pids for pids in strangers[1:]]
            present = timeline.within(Curve.of_losses(samples.times, losses))
            yield Claim(present, {"process": f"pid {pid}", "gpu": uuid}, "inferred")


CAUSE = Cause(
    name="noisy_neighbour",
    look=Look(HOST, 3),
    title="another process on the same hardware",
    story="It lost {time} to {who}, which ran on the engine's hardware",
    advice="Move that process away, or give the engine its own cores and its own GPU or MIG slice.",
    holds=_holds,
)
