"""It met a crowd while another replica of its model, or another data-parallel engine of its own, had room.

Silent when all are as busy, or the other is not serving.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from laggard.diagnosis.arrays import Array, Concurrency, middle
from laggard.diagnosis.cause import NO_TOKENS, Breakdown, Cause, Finder, Found
from laggard.diagnosis.causes import batch_size
from laggard.diagnosis.columns import Columns
from laggard.diagnosis.inferred.own_work import MIN_REQUESTS
from laggard.diagnosis.inferred.traffic import SERVED, Traffic, stays_of
from laggard.diagnosis.model.timeline import Timeline
from laggard.records.colours import OUTSIDE, Look
from laggard.records.engines import SCHEDULER, EngineSettings
from laggard.records.rows import Request
from laggard.records.verdicts import Culprit

ROOM = 0.5  # It held at most this share of what this replica was serving.
ALIVE_WITHIN_NS = 30 * 10**9
MIN_SHARE = 0.1  # Of the stretch. Any replica makes a newcomer wait for a step.
MIN_MORE = 4  # Requests. An even router leaves smaller differences all the time.
MAX_KV_USAGE = 0.9
STALLED_STEPS = 50  # An engine whose step lasts as long as this many has no room, whatever its size.


class _Peer:
    def __init__(self, requests: Columns[Request], traffic: Traffic) -> None:
        stays = stays_of(requests, traffic.evidence)
        self._present, self._served, self._own = Concurrency(stays.came, stays.left), stays.served, traffic.serving
        # With even routing it never has room, and then no request need be looked at. None began before the origin.
        changes = np.concatenate([[0], self._present.changes(), self._own.changes()])
        until = traffic.evidence.times_of(traffic.evidence.judged, *SERVED, "end_ns").max()
        self.ever_has_room = self._has_room(changes[(changes >= 0) & (changes <= until)]).any()

    def _has_room(self, times: Array) -> Array:
        return np.asarray(self._present.at(times) <= ROOM * self._own.at(times))

    def share_with_room(self, start: float, end: float) -> float:
        first, stop = np.searchsorted(self._served, (start - ALIVE_WITHIN_NS, end + ALIVE_WITHIN_NS))
        # It served before this wait and after it began, so it was neither starting nor gone.
        alive = first < stop and self._served[first] < start < self._served[stop - 1]
        return float(np.mean(self._has_room(np.linspace(start, end, 9)))) if alive else 0


def _kind(request: Request) -> tuple[str, bool, str]:
    """A client's name for an upstream may be another name for this very engine, so only like is compared with like."""
    return request.model, request.first_token_ns is None, request.leg


def _waits(breakdown: Breakdown) -> dict[str, float]:
    """Its waits for room, by cause. A wait of its own would have been as long anywhere."""
    for_room = (cause.name for cause in breakdown.causes if cause.acts_on == "admission" and not cause.own_wait)
    waits = {name: breakdown.parts[name] for name in for_room if name in breakdown.parts}
    return waits if sum(waits.values()) >= MIN_SHARE * (breakdown.end - breakdown.start) else {}


def _among_replicas(traffic: Traffic) -> Finder | None:
    everyone, peers = traffic.others, dict[tuple[str, bool, str], list[_Peer]]()
    others = everyone.take(~everyone.equal("replica", traffic.evidence.replica) & everyone.equal("clock", "epoch"))
    kinds = traffic.requests.places_by(_kind) if others else {}
    for kind, alike in others.grouped(_kind).items():
        _, _, leg = kind
        for requests in alike.grouped("replica").values() if kind in kinds else ():
            only_prefills = not leg and middle(np.maximum(requests.ints("output_tokens"), 0)) == 1
            if len(requests) >= MIN_REQUESTS and not only_prefills and (peer := _Peer(requests, traffic)).ever_has_room:
                peers.setdefault(kind, []).append(peer)

    def find(breakdown: Breakdown) -> Iterator[Found]:
        if _kind(breakdown.request) not in peers or not (waits := _waits(breakdown)):
            return
        share = max(peer.share_with_room(*breakdown.waited) for peer in peers[_kind(breakdown.request)])
        for name, ns in waits.items():
            yield Found(ns * share, {"replica": traffic.evidence.replica}, taken_from=name)

    return find if peers else None


class _Load(NamedTuple):
    running: Array
    queued: Array  # For room.
    serves: Array
    has_room: Array


class _Engine:
    """One scheduler's load over time."""

    def __init__(self, timeline: Timeline, alive_within_ns: int) -> None:
        self._timeline, self._alive_within_ns = timeline, alive_within_ns
        self._running = timeline.running
        self._queued = np.maximum(timeline.waiting - timeline.deferred, 0)
        self._full = (self._queued > 0) | (self._running >= (timeline.evidence.settings.number("slots") or np.inf))
        # Its queue then says nothing of how long a newcomer would wait.
        self._stuck = timeline.kv_usage >= MAX_KV_USAGE
        self._stuck |= timeline.duration > STALLED_STEPS * np.median(timeline.duration)
        ranks = timeline.ranks.numbers
        self.culprit: Culprit = {"replica": timeline.evidence.replica}
        if ranks:
            self.culprit["rank"] = min(ranks)
        self.name = f"that of rank {min(ranks)}" if ranks else f"scheduler {timeline.scheduler}"

    def at(self, times: Array) -> _Load:
        begin, end = self._timeline.begin, self._timeline.end
        tick = np.minimum(np.searchsorted(end, times), end.size - 1)
        busy = (begin[tick] <= times) & (times <= end[tick])
        alive = (begin[0] - self._alive_within_ns < times) & (times < end[-1] + self._alive_within_ns)
        serves = alive & ~(self._stuck[tick] & busy)
        return _Load(self._running[tick] * busy, self._queued[tick] * busy, serves, serves & ~(self._full[tick] & busy))


def _among_engines(traffic: Traffic) -> Finder | None:
    processes = traffic.evidence.records.processes
    groups = max((EngineSettings.of([each]).number("groups") or 1 for each in processes), default=1)
    latest = {(each.host, each.pid): each for each in processes if each.process == SCHEDULER}
    # One that got no request at all has taken no step.
    any_idle = min(groups, sum(not (each.ended or each.paused) for each in latest.values())) > len(traffic.timelines)
    if len(traffic.timelines) + any_idle < 2:
        return None
    # Otherwise two schedulers are one engine before and after a restart, unless both were stepping.
    engines = {each: _Engine(each, ALIVE_WITHIN_NS if groups > 1 else 0) for each in traffic.timelines}

    def loads(own: _Engine, start: float, end: float) -> tuple[Array, Array, Array, Array]:
        """Its size and its queue, the size of the emptiest other with room, and the shortest other queue."""
        times = np.linspace(start, end, 19)[1::2]
        mine, others = own.at(times), [each.at(times) for each in engines.values() if each is not own]
        idle = np.full(times.size, 0 if any_idle else np.inf)
        emptiest = np.min([idle, *(np.where(each.has_room, each.running, np.inf) for each in others)], axis=0)
        shortest = np.min([idle, *(np.where(each.serves, each.queued, np.inf) for each in others)], axis=0)
        return mine.running, mine.queued, emptiest, shortest

    def find(breakdown: Breakdown) -> Iterator[Found]:
        if not (timeline := traffic.timeline_of(breakdown.request)):
            return
        own, shares = engines[timeline], dict[str, float]()
        if waits := _waits(breakdown):
            size, queued, emptiest, shortest = loads(own, *breakdown.waited)
            had_room = (emptiest <= np.maximum(ROOM * size, size + queued - MIN_MORE)) & (emptiest < size)
            # In a much shorter queue it would still have waited for its part.
            is_shorter = shortest <= np.minimum(ROOM * queued, queued - MIN_MORE)
            saved = np.where(had_room, queued > 0, np.where(is_shorter, 1 - (shortest + 1) / (queued + 1), 0))
            shares = dict.fromkeys(waits, float(np.mean(saved)))
        if breakdown.parts.get(batch_size.CAUSE.name, 0) >= MIN_SHARE * (breakdown.end - breakdown.start):
            size, _, emptiest, _ = loads(
                own, max(breakdown.start, min(breakdown.waited[1], breakdown.end)), breakdown.end
            )
            uneven = emptiest <= np.minimum(ROOM * size, size - MIN_MORE)
            # Even routing would have moved half the difference.
            moved = np.where(uneven, size - emptiest, 0).sum() / 2
            shares[batch_size.CAUSE.name] = moved / max(np.maximum(size - 1, 0).sum(), 1)
        for name, share in shares.items():
            yield Found(breakdown.parts[name] * share, own.culprit, taken_from=name, subject=own.name)

    return find


def _finds(traffic: Traffic) -> Finder | None:
    finders = list(filter(None, (_among_engines(traffic), _among_replicas(traffic))))
    return (lambda breakdown: (found for finder in finders for found in finder(breakdown))) if finders else None


CAUSE = Cause(
    name="replica_imbalance",
    look=Look(OUTSIDE, 1),
    title="uneven routing",
    story="It lost {time} on replica {who} while another engine had less to do",
    advice="Route by the requests or tokens in flight, not in turn, and check for sticky sessions.",
    advice_on={NO_TOKENS: "Route by the requests in flight, not in turn, and check for sticky sessions."},
    about="the busy data-parallel engine was {subject}",
    finds=_finds,
)
