"""When an engine process was ready to run and got no CPU."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from laggard.diagnosis.arrays import Array, Curve, stretches
from laggard.diagnosis.evidence import Samples
from laggard.diagnosis.model.timeline import Timeline
from laggard.records.engines import rank_of
from laggard.records.verdicts import Basis

# Shares of the time spent in the run queue.
MOST_THAT_IS_USUAL = 0.3
STARVED_ABOVE_USUAL = 0.25
MAX_RIVALS = 8  # Each takes a column as long as the recording.


class Spell(NamedTuple):
    process: str
    rival: str  # The outside process seen on its CPUs, or "".
    ns: Array  # For each tick, at most this.
    basis: Basis


def smoothed(losses: Array) -> Array:
    """A counter moves when a wait ends, so a wait may show one sample late."""
    padded = np.concatenate([[0], losses, [0]])
    return np.asarray(np.max([padded[:-2], padded[1:-1], padded[2:]], axis=0))


def spells(timeline: Timeline) -> Iterator[Spell]:
    host = [(name, samples) for name, samples in timeline.evidence.host if timeline.depends_on(name)]
    has_workers = any(rank_of(name) is not None for name, _ in host)
    for name, samples in host:
        if not (by_rival := _by_rival(samples)):
            continue
        limit, rank, ranks = timeline.duration, rank_of(name), timeline.ranks
        if rank is None and has_workers:
            limit = _outside_the_model(timeline)
        elif rank is not None and ranks.numbers:
            # Likewise a worker spins while the scheduler works.
            limit = np.nan_to_num(ranks.step[:, ranks.numbers.index(rank)])
        basis: Basis = "inferred" if has_workers and not ranks.numbers else "measured"
        for rival, losses in by_rival.items():
            waited = timeline.within(Curve.of_losses(samples.times, losses))
            waited *= np.minimum(1, limit / np.maximum(timeline.duration, 1))
            # Within one long step it may only have been yielding to the engine's own busy process.
            doubtful = (timeline.duration > 2 * np.median(np.diff(samples.times))) & (not rival)
            yield Spell(name, rival, waited * ~doubtful, basis)
            yield Spell(name, rival, waited * doubtful, "inferred")


def _by_rival(samples: Samples) -> dict[str, Array]:
    lengths = np.maximum(np.diff(samples.times), 1)
    shares = np.minimum(samples.rises("runqueue_wait_ns") / lengths, 1)
    usual = min(float(np.median(shares)), MOST_THAT_IS_USUAL)
    over_three = np.convolve(shares, np.ones(3) / 3)[1:-1]
    starved = smoothed(over_three > usual + STARVED_ABOVE_USUAL) > 0
    losses = np.maximum(smoothed(shares) - usual, 0) * lengths
    found: dict[str, Array] = {}
    for first, stop in stretches(starved):
        seen = [name for row in samples.rows[first : stop + 1] if (name := getattr(row, "rival", ""))]
        rival = max(sorted(set(seen)), key=seen.count, default="")
        # One that was seen only in passing does not account for the spell.
        rival = rival if len(seen) >= (stop - first) / 3 else ""
        rival = rival if rival in found or len(found) < MAX_RIVALS else ""
        found.setdefault(rival, np.zeros(lengths.size))[first:stop] = losses[first:stop]
    return found


def _outside_the_model(timeline: Timeline) -> Array:
    """The scheduler spins while its workers run, and starving it then costs nothing."""
    if not timeline.ranks.numbers:
        return np.zeros(timeline.duration.size)
    outside = np.nan_to_num(timeline.duration - np.fmax.reduce(timeline.ranks.step, axis=1))
    return np.asarray(np.maximum(outside - np.median(outside), 0))
