"""It ran several times slower than usual while its GPUs stood idle. Silent without GPU samples, or with them busy."""

from collections.abc import Iterator

import numpy as np

from laggard.diagnosis.cause import Breakdown, Cause, Finder, Found
from laggard.diagnosis.columns import Columns
from laggard.diagnosis.evidence import Samples
from laggard.diagnosis.inferred.own_work import MIN_REQUESTS, later_tokens
from laggard.diagnosis.inferred.traffic import Traffic, median
from laggard.records.colours import DEVICES, Look
from laggard.records.groups import grouped
from laggard.records.rows import Request
from laggard.records.verdicts import OWN, UNEXPLAINED

IDLE_PERCENT, BUSY_PERCENT = 5, 20
SLOWER = 3
READINGS = 9


def _gpus(traffic: Traffic) -> list[Samples]:
    """Those of its ranks, or else of its host. A file names no host."""
    evidence = traffic.evidence
    if evidence.gpus:
        return list(evidence.gpus.values())
    gpus = evidence.records.gpus
    hosts = {"", evidence.replica, *(process.host for process in evidence.records.processes)}
    near = gpus.take(np.isin(gpus.keys("host"), list(map(hash, hosts)))).grouped("uuid")
    return [Samples(rows, evidence.origin_ns) for rows in near.values()]


def _decoding(request: Request) -> tuple[int, int] | None:
    first, last = request.first_token_ns or request.first_chunk_ns, request.last_token_ns or request.end_ns
    return (first, last) if first and last > first and request.clock == "epoch" else None


def _finds(traffic: Traffic) -> Finder | None:
    gpus = _gpus(traffic)
    if not gpus or not all(np.any(gpu.column("utilization_percent") <= IDLE_PERCENT) for gpu in gpus):
        return None
    with_tokens = traffic.requests.take(later_tokens(traffic.requests) > 0)
    streams = [(each, span) for each in with_tokens if (span := _decoding(each))]
    if not streams:
        return None
    bounds = traffic.evidence.times(t for _, span in streams for t in span).reshape(-1, 2)
    times = np.linspace(bounds[:, 0], bounds[:, 1], READINGS, axis=1)
    busiest = np.max([gpu.at(["utilization_percent"], times)[0] for gpu in gpus], axis=0)
    paces = np.diff(bounds)[:, 0] / later_tokens(Columns.of([request for request, _ in streams]))
    on_gpu, idle = np.median(busiest, axis=1) >= BUSY_PERCENT, np.all(busiest <= IDLE_PERCENT, axis=1)
    slowdown: dict[int, float] = {}
    for own in map(np.array, grouped(range(len(streams)), lambda n: streams[n][0].model).values()):
        if on_gpu[own].sum() >= MIN_REQUESTS:
            ratios = paces[own] / median(paces[own][on_gpu[own]].tolist())
            slow = idle[own] & (ratios >= SLOWER)
            slowdown |= {id(streams[n][0]): float(ratio) for n, ratio in zip(own[slow], ratios[slow], strict=True)}
    # A stopped engine leaves its GPUs idle too, but then one gap holds the time.
    flowing = (each for each, (first, last) in streams if (each.max_gap_ns or 0) < (last - first) / 2)
    slowdown = {id(each): slowdown[id(each)] for each in flowing if id(each) in slowdown}

    def find(breakdown: Breakdown) -> Iterator[Found]:
        if ratio := slowdown.get(id(breakdown.request)):
            working_ns = breakdown.parts[OWN] + breakdown.parts[UNEXPLAINED]
            yield Found(working_ns * (1 - 1 / ratio), {"replica": traffic.evidence.replica}, also_from=OWN)

    return find if slowdown else None


CAUSE = Cause(
    name="cpu_fallback",
    look=Look(DEVICES, 2),
    title="a model that fell back to the CPU",
    story="It lost {time} on {who}, whose GPUs stood idle while it ran slowly",
    advice="Check that the engine still sees its GPU and that the model fits it, drop {weight_offload}, and restart.",
    finds=_finds,
)
