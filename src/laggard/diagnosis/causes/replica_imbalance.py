"""It queued while another replica of its model had room. Silent when all are as busy, or the other is not serving."""

from collections.abc import Iterator

import numpy as np

from laggard.diagnosis.arrays import Array, Concurrency
from laggard.diagnosis.cause import Breakdown, Cause, Finder, Found
from laggard.diagnosis.inferred.own_work import MIN_REQUESTS
from laggard.diagnosis.inferred.traffic import Traffic, median, stays_of
from laggard.records.colours import OUTSIDE, Look
from laggard.records.groups import grouped
from laggard.records.rows import Request

ROOM = 0.5  # It held at most this share of what this replica was serving.
ALIVE_WITHIN_NS = 30 * 10**9
MIN_SHARE = 0.1  # Of the stretch. Any replica makes a newcomer wait for a step.


class _Peer:
    def __init__(self, requests: list[Request], traffic: Traffic) -> None:
        stays = stays_of(requests, traffic.evidence)
        self._present, self._served = Concurrency(stays.came, stays.left), stays.served

    def has_room(self, times: Array, most: Array) -> Array:
        first, stop = np.searchsorted(self._served, (times[0] - ALIVE_WITHIN_NS, times[-1] + ALIVE_WITHIN_NS))
        # It served before this wait and after it began, so it was neither starting nor gone.
        alive = first < stop and self._served[first] < times[0] < self._served[stop - 1]
        return np.asarray((self._present.at(times) <= most) & alive)


def _kind(request: Request) -> tuple[str, bool]:
    """A client's name for an upstream may be another name for this very engine, so only like is compared with like."""
    return request.model, request.first_token_ns is None


def _finds(traffic: Traffic) -> Finder | None:
    kinds = set(map(_kind, traffic.requests))
    others = [each for each in traffic.others if each.replica != traffic.evidence.replica and each.clock == "epoch"]
    peers: dict[tuple[str, bool], list[_Peer]] = {}
    for (kind, _), requests in grouped(others, lambda request: (_kind(request), request.replica)).items():
        only_prefills = median([request.output_tokens or 0 for request in requests]) == 1
        if kind in kinds and len(requests) >= MIN_REQUESTS and not only_prefills:
            peers.setdefault(kind, []).append(_Peer(requests, traffic))

    def find(breakdown: Breakdown) -> Iterator[Found]:
        of_admission = (cause.name for cause in breakdown.causes if cause.acts_on == "admission")
        waits = {name: breakdown.parts[name] for name in of_admission if name in breakdown.parts}
        if sum(waits.values()) < MIN_SHARE * (breakdown.end - breakdown.start) or _kind(breakdown.request) not in peers:
            return
        times = np.linspace(*breakdown.waited, 9)
        most = ROOM * traffic.serving.at(times)
        share = max(float(np.mean(peer.has_room(times, most))) for peer in peers[_kind(breakdown.request)])
        for name, ns in waits.items():
            yield Found(ns * share, {"replica": traffic.evidence.replica}, taken_from=name)

    return find if peers else None


CAUSE = Cause(
    name="replica_imbalance",
    look=Look(OUTSIDE, 1),
    title="uneven routing",
    story="It queued for {time} on {who} while another replica had room",
    advice="Route by the requests or tokens in flight, not in turn, and check for sticky sessions.",
    finds=_finds,
)
