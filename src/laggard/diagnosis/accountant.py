"""Adds up where some requests' time went, as arrays with a value for each request or account.

Only what is rare is looked at request by request: a wait of its own, a late delivery, or time without steps.
"""

from typing import NamedTuple

import numpy as np

from laggard.diagnosis.account import Account, Postings
from laggard.diagnosis.arrays import Array
from laggard.diagnosis.cause import Metric, OwnWait
from laggard.diagnosis.columns import Columns
from laggard.diagnosis.failures import Failures
from laggard.diagnosis.front_end import FrontEnd
from laggard.diagnosis.in_engine import Stretches, divide
from laggard.diagnosis.inferred.own_work import Segment, from_spans
from laggard.diagnosis.inferred.traffic import SERVED, Traffic
from laggard.diagnosis.model.ledger import Ledger
from laggard.diagnosis.model.turns import Turns
from laggard.diagnosis.own_waits import outside, own_waits
from laggard.records.latency import first_output_ns, handed_over_ns
from laggard.records.rows import Request


class _Spans(NamedTuple):
    """The time that each account covers. The engine made the output that ends it at `ready`."""

    request: Array
    start: Array
    ready: Array
    end: Array


class Accountant:
    """All its requests are in one ledger's steps, or in no steps. Times count from the evidence's origin."""

    def __init__(
        self, requests: Columns[Request], ledger: Ledger | None, front_end: FrontEnd, traffic: Traffic
    ) -> None:
        self.requests, self.ledger, self.front_end, self.traffic = requests, ledger, front_end, traffic
        self.failures: dict[int, Failures] = {}  # By request, the causes whose code raised on it.
        times_of = front_end.evidence.times_of
        self._start, self._end = times_of(requests, "start_ns"), times_of(requests, "end_ns")
        self._began = front_end.evidence.last_attempts(requests)
        entered = np.minimum(np.fmax(times_of(requests, handed_over_ns), self._began), self._end)
        latest = np.where(requests.ints(from_spans), self._began + front_end.usual_in, np.inf)
        self.entered = np.minimum(entered, latest)
        self.served = self._in_engine(times_of(requests, *SERVED))
        self._done = times_of(requests, "frontend_done_ns")
        finished = requests.equal("outcome", "completed") | ~np.isnan(self._done)
        last_token = times_of(requests, "last_token_ns")
        if ledger:
            self._turns = turns = Turns(ledger.timeline, requests, self._start, self._end)
            turn, request = turns.of(np.arange(len(requests)))
            last_step = np.full(len(requests), np.nan)
            np.fmax.at(last_step, request, ledger.timeline.delivered[ledger.timeline.runs.stop[turns.run[turn]] - 1])
            last_token = np.where(np.isnan(last_token), last_step, last_token)
        self._left = self._in_engine(np.where(finished, last_token, np.nan))
        self._own_waits = dict(self._find_own_waits()) if front_end.evidence.waits else {}

    def failures_on(self, request: int) -> Failures:
        return self.failures.setdefault(request, Failures())

    def accounts(self) -> list[Account]:
        """All the end-to-end accounts, in the requests' order, then those of TTFTs, then those of longest gaps."""
        requests, times_of = self.requests, self.front_end.evidence.times_of
        whole = _Spans(np.arange(len(requests)), self._start, self._left, self._end)
        first_chunk = times_of(requests, first_output_ns)
        own = np.flatnonzero(~np.isnan(first_chunk))
        ready = np.minimum(first_chunk, self._in_engine(times_of(requests, "first_token_ns")))
        ttft = _Spans(own, self._start[own], ready[own], first_chunk[own])
        own = np.flatnonzero((requests.ints("max_gap_end_ns") > 0) & (requests.ints("max_gap_ns") > 0))
        gap_end = times_of(requests, "max_gap_end_ns")[own]
        gap = self._gaps(own, gap_end - requests.ints("max_gap_ns")[own], gap_end)
        metrics: list[Metric] = ["e2e"] * len(requests)
        metrics += ["ttft"] * ttft.request.size
        metrics += ["gap"] * gap.request.size
        return self._accounts(metrics, _Spans(*map(np.concatenate, zip(whole, ttft, gap, strict=True))))

    def gap(self, request: int, start: float, end: float) -> Account:
        return self._accounts(["gap"], self._gaps(np.array([request]), np.array([start]), np.array([end])))[0]

    def _in_engine(self, times: Array) -> Array:
        """Clips each time to between the request's entry to the engine and its end. NaN becomes its end."""
        return np.asarray(np.fmin(np.maximum(times, self.entered), self._end))

    def _find_own_waits(self) -> list[tuple[int, list[OwnWait]]]:
        evidence, found = self.front_end.evidence, []
        for place, request in enumerate(self.requests):
            if any(name in evidence.waits for name in request.sequences):
                found.append((place, own_waits(request, evidence, self.front_end.causes, self._in_batch(place))))
        return found

    def _in_batch(self, request: int) -> list[tuple[float, float]]:
        if not self.ledger:
            return []
        timeline, run = self.ledger.timeline, self._turns.runs_of(request)
        times = timeline.begin[timeline.runs.first[run]], timeline.end[timeline.runs.stop[run] - 1]
        return list(zip(*(each.tolist() for each in times), strict=True))

    def _gaps(self, request: Array, start: Array, end: Array) -> _Spans:
        """The engine's part lasts until it next gave the request a token."""
        ready = self._left[request]
        if self.ledger:
            timeline, (turn, gap) = self.ledger.timeline, self._turns.of(request)
            run, due = self._turns.run[turn], timeline.sent_from.searchsorted(start, side="right")[gap]
            gives = (timeline.runs.decode[run] > 0) & (timeline.runs.stop[run] > due)
            next_token = end.copy()
            ticks = np.maximum(timeline.runs.first[run], due)[gives]
            np.minimum.at(next_token, gap[gives], timeline.delivered[ticks])
            ready = np.where(start < ready, next_token, start)
        return _Spans(request, start, np.clip(ready, start, end), end)

    def _accounts(self, metrics: list[Metric], spans: _Spans) -> list[Account]:
        request, start, ready, end = spans
        accounts = list(map(Account, request.tolist(), metrics, start.tolist(), end.tolist()))
        postings, front_end = Postings(request.size), self.front_end
        entered = np.minimum(np.maximum(start, self.entered[request]), ready)
        began = np.minimum(np.maximum(start, self._began[request]), entered)
        self._outside(postings, began, entered, entered, front_end.usual_in)
        self._inside(accounts, postings, spans._replace(start=self._still_in_front_end(postings, spans, entered)))
        left_ns = self._outside(postings, ready, self._last_stop_that_counts(spans), end, front_end.usual_out)
        postings.enter_in(accounts)
        for place in np.flatnonzero(left_ns > front_end.ordinary_out).tolist():
            account, late = accounts[place], (float(ready[place]), float(end[place]), float(left_ns[place]))
            failures = self.failures_on(account.request)
            for cause, stop, ns in front_end.undelivered(self.requests[account.request], *late, failures):
                account.add(cause, ns, stop, None)
        return accounts

    def _last_stop_that_counts(self, spans: _Spans) -> Array:
        """Once the front end is done with a request, a stop holds it up only by lasting until it is delivered."""
        end = spans.end
        done = np.fmin(np.minimum(np.maximum(self._done[spans.request], spans.ready), self._end[spans.request]), end)
        for _, _, ns in self.front_end.stopped(end - (end - done) / 10, end, 1):
            done = np.where(ns > 0, end, done)
        return np.asarray(done)

    def _outside(self, postings: Postings, start: Array, stops_until: Array, end: Array, usual_ns: float) -> Array:
        """Posts time outside the engine as own work up to `usual_ns`, then to stops. Returns what is left."""
        length = np.maximum(end - start, 0)
        postings.own_ns += np.minimum(usual_ns, length)
        left_ns = np.maximum(length - usual_ns, 0)
        return np.asarray(left_ns - self._stopped(postings, start, stops_until, left_ns))

    def _stopped(self, postings: Postings, start: Array, end: Array, most_ns: Array) -> Array:
        total_ns = np.zeros(start.size)
        for cause, stop, ns in self.front_end.stopped(start, end, most_ns):
            postings.add(cause, stop, np.arange(start.size), ns)
            total_ns += ns
        return total_ns

    def _still_in_front_end(self, postings: Postings, spans: _Spans, entered: Array) -> Array:
        """Where the hand-over was not recorded, a stop before the scheduler had the request came before it."""
        queued = self.front_end.evidence.times_of(self.requests, "queued_ns")
        queued = np.where(self.requests.ints("submitted_ns") < 0, queued, np.nan)[spans.request]
        queued = np.fmax(np.minimum(queued, spans.ready), entered)
        return np.asarray(entered + self._stopped(postings, entered, queued, queued - entered))

    def _inside(self, accounts: list[Account], postings: Postings, spans: _Spans) -> None:
        """A request's own wait is its whole reason for that time, whatever else the engine did meanwhile."""
        was_there = spans.start < spans.ready
        one_by_one = was_there & (np.isin(spans.request, list(self._own_waits)) | (not self.ledger))
        whole = np.flatnonzero(was_there & ~one_by_one)
        parts = [np.column_stack([whole, spans.start[whole], spans.ready[whole]])]
        for place in np.flatnonzero(one_by_one).tolist():
            account, start, end = accounts[place], float(spans.start[place]), float(spans.ready[place])
            waits = self._waited(account, start, end)
            if self.ledger:
                parts.append(np.reshape([(place, *part) for part in outside(waits, start, end)], (-1, 3)))
            else:
                self._estimated(account, start, end, waits)
        if self.ledger:
            account, start, end = np.vstack(parts).T
            positions = map(self.ledger.timeline.position, (start, end))
            stretches = Stretches(account.astype(int), spans.request[account.astype(int)], *positions)
            divide(stretches, self.ledger, self._turns, postings)

    def _waited(self, account: Account, start: float, end: float) -> list[tuple[float, float]]:
        waits = self._own_waits.get(account.request, [])
        for wait in waits:
            first, last = max(wait.start, start), min(wait.end, end)
            if wait.cause and first < last:
                position = self.ledger.timeline.position if self.ledger and wait.cause.blames else None
                stretch = (float(position(first)), float(position(last))) if position else None
                account.add(wait.cause, last - first, wait, stretch)
        return [(wait.start, wait.end) for wait in waits]

    def _estimated(self, account: Account, start: float, end: float, waits: list[tuple[float, float]]) -> None:
        request = self.requests[account.request]
        for segment in self.traffic.segments(request):
            clipped = max(segment.start, start), min(segment.end, end)
            length = sum(last - first for first, last in outside(waits, *clipped))
            if length <= 0 or (account.metric == "ttft" and segment.kind == "decode"):
                continue
            known_ns, own_ns = segment.own_ns + segment.spare_ns, segment.own_ns
            if account.metric == "gap":
                own_ns = own_ns / max(1, sum(request.gap_counts))
            own_ns = min(own_ns, length)
            account.segments.append(Segment(segment.kind, *clipped, own_ns, length - own_ns if known_ns else 0))
            account.own_ns += own_ns
            if segment.kind in ("prefill", "head"):
                account.own_prefill_ns += own_ns
