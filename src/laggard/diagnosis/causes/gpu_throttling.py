"""Steps were slow for their work while a GPU's clock was down. Silent when the GPUs sit at their power cap."""

from collections.abc import Iterator

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.diagnosis.cause import Cause, Claim
from laggard.diagnosis.evidence import Samples
from laggard.diagnosis.model.ranks import near_sum
from laggard.diagnosis.model.timeline import Timeline
from laggard.records.colours import DEVICES, Look
from laggard.records.throttle import BITS

BELOW = 0.92  # Of its peers' clock, or of its own usual one.
BELOW_WHEN_CAPPED = 0.8  # At their power cap, sound GPUs settle on different clocks.
CAP_SAMPLES = 61
_DISTRESS = BITS["sw_thermal"] | BITS["hw_thermal"] | BITS["hw_slowdown"] | BITS["power_brake"]


def held_back(timeline: Timeline) -> dict[int, Array]:
    """For each rank's column, the ticks in which its GPU ran slow. The slowest GPU of a tick is the one named."""
    ranks, gpus, middle = timeline.ranks, timeline.evidence.gpus, (timeline.begin + timeline.end) / 2
    seen = {column: gpus[uuid] for column, rank in enumerate(ranks.numbers) if (uuid := ranks.gpus[rank]) in gpus}
    if not seen or _all_alike(list(seen.values())):
        return {}
    readings = np.array([samples.at(("throttle_mask", "sm_clock_mhz"), middle) for samples in seen.values()])
    masks, clocks = np.fmax(readings[:, 0], 0).astype(np.int64), readings[:, 1]
    clocks[masks & BITS["idle"] > 0] = np.nan  # An idle GPU drops its clock and slows nobody.
    read = ~np.isnan(clocks)
    if not read.any():
        return {}
    ordered = np.sort(np.where(read, clocks, np.inf), axis=0)
    # The upper median, so that of two GPUs the faster is the peer.
    peers = np.take_along_axis(ordered, (read.sum(axis=0) // 2)[None], axis=0)[0]
    tops = [np.nan_to_num(samples.column("max_sm_clock_mhz")).max() for samples in seen.values()]
    usual = max(np.quantile(clocks[read], 0.9), *tops)
    capped = np.sum([_near_its_cap(samples, middle) for samples in seen.values()], axis=0)
    # One GPU alone at its cap has a lower limit than the others, or needs more power for the same work.
    slow = clocks < np.where(capped >= max(2, len(seen) / 2), BELOW_WHEN_CAPPED, BELOW) * peers
    slow |= (masks & _DISTRESS > 0) & (clocks < BELOW * usual)
    return dict(zip(seen, slow & (clocks == ordered[0]), strict=True))


def _all_alike(gpus: list[Samples]) -> bool:
    """No clock was ever far below another, or below its maximum. That is the usual case, and quick to see."""
    clocks, tops = (np.concatenate([gpu.column(name) for gpu in gpus]) for name in ("sm_clock_mhz", "max_sm_clock_mhz"))
    return bool(np.fmin.reduce(clocks) >= BELOW * np.fmax.reduce(np.append(clocks, tops)))


def _near_its_cap(samples: Samples, times: Array) -> Array:
    """The bit flickers while a GPU hovers at its cap, so one reading says little."""
    capped = np.nan_to_num(samples.column("throttle_mask")).astype(np.int64) & BITS["sw_power_cap"] > 0
    capped[1:] |= samples.rises("power_cap_ns_total") > 0
    return np.asarray(np.interp(times, samples.times, near_sum(capped, CAP_SAMPLES)) > 0)


def _holds(timeline: Timeline) -> Iterator[Claim]:
    for column, slow in held_back(timeline).items():
        yield Claim(timeline.duration * slow, timeline.ranks.culprit(column), "inferred")


CAUSE = Cause(
    name="gpu_throttling",
    look=Look(DEVICES, 1),
    title="a throttled GPU",
    story="It lost {time} while the GPU of {who} ran at a low clock",
    advice="Drain this replica, then check that GPU's cooling and power limit (nvidia-smi -q -d PERFORMANCE).",
    acts_on="ranks",
    holds=_holds,
)
