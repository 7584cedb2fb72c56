"""Adds up where one request's time went between two moments."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from laggard.diagnosis.cause import BatchWork, Cause, Claim, Found, Metric, OwnWait, Stop
from laggard.diagnosis.failures import Failures
from laggard.diagnosis.front_end import FrontEnd
from laggard.diagnosis.inferred.own_work import Segment, from_spans
from laggard.diagnosis.inferred.traffic import Traffic
from laggard.diagnosis.model import ledger as columns
from laggard.diagnosis.model.ledger import Ledger
from laggard.diagnosis.model.runs import Run
from laggard.diagnosis.model.turns import sits_out_until
from laggard.diagnosis.own_waits import outside, own_waits
from laggard.records.latency import handed_over_ns, last_attempt_ns
from laggard.records.rows import Request
from laggard.records.verdicts import OWN

Source = Claim | Stop | Found | OwnWait


@dataclass(slots=True)
class CauseTotal:
    """One cause's part."""

    cause: Cause
    ns: float = 0
    sources: list[tuple[Source, float]] = field(default_factory=list)
    stretches: list[tuple[float, float]] = field(default_factory=list)  # Positions at which others are to blame.


@dataclass(slots=True)
class _Stay:
    """An unbroken stretch in the batch, between its turns, or on its way through a pipeline, between two positions."""

    start: float
    end: float
    runs: list[Run]


class Account:
    """How one latency is divided."""

    def __init__(self, metric: Metric, start: float, end: float) -> None:
        self.metric, self.start, self.end = metric, start, end
        self.own_ns = self.own_prefill_ns = self.engine_ns = self.present = 0.0
        self.entries: dict[str, CauseTotal] = {}
        self.segments: list[Segment] = []

    def move(self, name: str, cause: Cause, ns: float, source: Source) -> None:
        """From own work, from another cause, or else from what is unexplained."""
        if name == OWN:
            self.own_ns -= ns
        elif entry := self.entries.get(name):
            kept = max(0, 1 - ns / entry.ns)
            entry.ns, entry.sources = entry.ns * kept, [(each, part * kept) for each, part in entry.sources]
        self.add(cause, ns, source, None)

    def add(self, cause: Cause, ns: float, source: Source | None, stretch: tuple[float, float] | None) -> None:
        if ns <= 1:
            return
        entry = self.entries.get(cause.name) or self.entries.setdefault(cause.name, CauseTotal(cause))
        entry.ns += ns
        if source:
            entry.sources.append((source, ns))
        if stretch:
            start, end = stretch
            if entry.stretches:
                earlier_start, earlier_end = entry.stretches[-1]
                if earlier_end >= start:
                    entry.stretches[-1] = earlier_start, end
                    return
            entry.stretches.append(stretch)


class Accountant:
    """Makes one request's accounts. Times count from the evidence's origin."""

    def __init__(self, request: Request, ledger: Ledger | None, front_end: FrontEnd, traffic: Traffic) -> None:
        self.request, self.ledger, self.front_end, self.traffic = request, ledger, front_end, traffic
        self.has_steps = ledger is not None
        self.failures = Failures()  # Of the causes, on this request alone.
        self._origin_ns = front_end.evidence.origin_ns
        self.start, self.end = request.start_ns - self._origin_ns, request.end_ns - self._origin_ns
        self._began = last_attempt_ns(request) - self._origin_ns
        self.entered = self._moment(handed_over_ns(request), self._began, self._began)
        if from_spans(request):
            self.entered = min(self.entered, self._began + front_end.usual_in)
        served_ns = request.first_scheduled_ns or request.first_token_ns or request.first_chunk_ns
        self.waited = self.entered, self._moment(served_ns, self.end, self.entered)
        finished = request.outcome == "completed" or request.frontend_done_ns is not None
        self.left = self._moment(request.last_token_ns if finished else None, self.end, self.entered)
        self._runs: list[Run] = []
        self._evicted_at = float("inf")
        self._sits_out_until: dict[int, float] = {}
        if ledger:
            runs, first, last = ledger.timeline.runs, *map(ledger.timeline.position, (self.start, self.end))
            named = (run for name in request.sequences for run in runs.by_sequence.get(name, ()))
            self._runs = sorted(
                (run for run in named if run.stop > first and run.first < last), key=attrgetter("index")
            )
            evictions = (tick for name in request.sequences for tick in runs.preempted.get(name, ()) if tick >= first)
            self._evicted_at = min(evictions, default=float("inf"))
            self._sits_out_until = sits_out_until(self._runs, request.sequences, ledger.timeline)
            if self._runs and finished and request.last_token_ns is None:
                last_tick = max(run.stop for run in self._runs) - 1
                self.left = min(max(float(ledger.timeline.delivered[last_tick]), self.entered), self.end)
        self._own_waits = own_waits(request, front_end.evidence, front_end.causes, self._times_in_batch())

    def _times_in_batch(self) -> Iterator[tuple[float, float]]:
        if self.ledger:
            timeline = self.ledger.timeline
            yield from ((timeline.begin[run.first], timeline.end[run.stop - 1]) for run in self._runs)

    def _moment(self, t_ns: int | None, default: float, earliest: float) -> float:
        return default if t_ns is None else min(max(t_ns - self._origin_ns, earliest), self.end)

    def whole(self) -> Account:
        return self._account("e2e", self.start, self.left, self.end)

    def until_first_chunk(self, ttft_ns: float) -> Account:
        end = self.start + ttft_ns
        ready = min(end, self._moment(self.request.first_token_ns, end, self.entered))
        return self._account("ttft", self.start, ready, end)

    def gap(self, end_ns: int, length_ns: int) -> Account:
        """The engine's part lasts until it next gave this request a token."""
        end = float(end_ns - self._origin_ns)
        start = ready = end - length_ns
        if not self.ledger:
            ready = self.left
        elif start < self.left:
            delivered = self.ledger.timeline.delivered
            due = int(self.ledger.timeline.sent_from.searchsorted(start, side="right"))
            tick = min((max(run.first, due) for run in self._runs if run.decode and run.stop > due), default=None)
            ready = end if tick is None else float(delivered[tick])
        return self._account("gap", start, min(max(ready, start), end), end)

    def _account(self, metric: Metric, start: float, ready: float, end: float) -> Account:
        """The output that ends this stretch was made at `ready`."""
        account, front_end, entered = Account(metric, start, end), self.front_end, min(max(start, self.entered), ready)
        if (began := max(start, self._began)) < entered:
            self._outside(account, began, entered, entered, front_end.usual_in)
        if entered < ready:
            self._in_engine(account, self._still_in_front_end(account, entered, ready), ready)
        if ready < end:
            left_ns = self._outside(account, ready, self._last_stop_that_counts(ready, end), end, front_end.usual_out)
            for cause, stop, ns in front_end.undelivered(self.request, ready, end, left_ns, self.failures):
                account.add(cause, ns, stop, None)
        return account

    def _last_stop_that_counts(self, ready: float, end: float) -> float:
        """Once the front end is done with a request, a stop holds it up only by lasting until it is delivered."""
        if not self.front_end.stops:
            return end
        done = self._moment(self.request.frontend_done_ns, end, ready)
        return end if done >= end or any(self.front_end.stopped(end - (end - done) / 10, end, 1)) else done

    def _outside(self, account: Account, start: float, stops_until: float, end: float, usual_ns: float) -> float:
        """Returns the time that has no reason."""
        own_ns = min(usual_ns, end - start)
        left_ns = end - start - own_ns
        account.own_ns += own_ns
        for cause, stop, ns in self.front_end.stopped(start, stops_until, left_ns):
            account.add(cause, ns, stop, None)
            left_ns -= ns
        return left_ns

    def _still_in_front_end(self, account: Account, entered: float, ready: float) -> float:
        """Where the hand-over was not recorded, a stop before the scheduler had the request came before it."""
        request = self.request
        if request.submitted_ns is None and request.queued_ns is not None:
            queued = min(request.queued_ns - self._origin_ns, ready)
            for cause, stop, ns in self.front_end.stopped(entered, queued, queued - entered):
                account.add(cause, ns, stop, None)
                entered += ns
        return entered

    def _in_engine(self, account: Account, start: float, end: float) -> None:
        """A request's own wait is its whole reason for that time, whatever else the engine did meanwhile."""
        for wait in self._own_waits:
            first, last = max(wait.start, start), min(wait.end, end)
            if wait.cause and first < last:
                position = self.ledger.timeline.position if self.ledger else None
                account.add(wait.cause, last - first, wait, (position(first), position(last)) if position else None)
        waits = [(wait.start, wait.end) for wait in self._own_waits]
        if not self.ledger:
            self._estimated(account, start, end, waits)
            return
        for first, last in outside(waits, start, end):
            self._inside(account, self.ledger, *map(self.ledger.timeline.position, (first, last)))

    def _estimated(self, account: Account, start: float, end: float, waits: list[tuple[float, float]]) -> None:
        for segment in self.traffic.segments(self.request):
            clipped = max(segment.start, start), min(segment.end, end)
            length = sum(last - first for first, last in outside(waits, *clipped))
            if length <= 0 or (account.metric == "ttft" and segment.kind == "decode"):
                continue
            known_ns, own_ns = segment.own_ns + segment.spare_ns, segment.own_ns
            if account.metric == "gap":
                own_ns = own_ns / max(1, sum(self.request.gap_counts))
            own_ns = min(own_ns, length)
            account.segments.append(Segment(segment.kind, *clipped, own_ns, length - own_ns if known_ns else 0))
            account.own_ns += own_ns
            if segment.kind in ("prefill", "head"):
                account.own_prefill_ns += own_ns

    def _inside(self, account: Account, ledger: Ledger, start: float, end: float) -> None:
        sums = ledger.between(start, end)
        account.engine_ns += sums[columns.TIME]
        account.present += sums[columns.PRESENT]
        for cause, claim, ns in ledger.was_held(sums):
            account.add(cause, ns, claim, None)
        position = start
        for stay in self._stays(ledger, start, end):
            self._left_out(account, ledger, position, stay.start, stay.runs[0].first)
            self._in_batch(account, ledger, stay)
            position = stay.end
        self._left_out(account, ledger, position, end, math.ceil(end))

    def _stays(self, ledger: Ledger, start: float, end: float) -> list[_Stay]:
        stays: list[_Stay] = []
        for run in self._runs:
            until = self._sits_out_until.get(run.index, run.stop)
            first, last = max(ledger.timeline.under_way_from(run), start), min(until, end)
            if first >= last:
                continue
            if stays and first <= (stay := stays[-1]).end:
                stay.runs.append(run)
                stay.end = max(stay.end, last)
            else:
                stays.append(_Stay(first, last, [run]))
        return stays

    def _left_out(self, account: Account, ledger: Ledger, start: float, end: float, until_tick: int) -> None:
        if start >= end:
            return
        eviction = ledger.after_eviction if end > self._evicted_at else None
        lately = min(max(start, ledger.timeline.too_late_from(until_tick)), end)
        for first, last in ((start, lately), (lately, end)):
            if first >= last:
                continue
            for cause, claim, ns in ledger.waited(ledger.between(first, last)):
                if claim.brief and first != lately:
                    continue
                if eviction:
                    account.add(eviction, ns, None, (first, last))
                else:
                    account.add(cause, ns, claim, (first, last))

    def _done_meanwhile(self, ledger: Ledger, stay: _Stay) -> tuple[float, float]:
        """Its own prefill and decodes in the earlier stages, while the steps ahead of it passed the later ones."""

        def hidden(run: Run) -> float:
            shown = ledger.shares.cost_of(run.index, run.first, run.first + 1)
            return shown / float(ledger.timeline.exposed[run.first]) - shown if run.first > stay.start else 0

        first, prefill = stay.runs[0], 0.0
        if first.prefill > 0 and stay.start < first.first < min(stay.end, self._evicted_at):
            prefill = min(hidden(first), ledger.between(stay.start, first.first)[columns.PREFILL])
        return prefill, sum(hidden(run) for run in stay.runs if run.prefill <= 0)

    def _base_sat_out(self, ledger: Ledger, stay: _Stay) -> tuple[float, float]:
        """The base cost of the steps that it was not in: those that read prompts, and the others."""
        timeline, prefills, decodes = ledger.timeline, 0.0, 0.0
        for start, end in outside(
            ((timeline.under_way_from(run), run.stop) for run in stay.runs), stay.start, stay.end
        ):
            base = ledger.between(start, end)[columns.BASE]
            reads = timeline.reads_prompts[int(start) : math.ceil(end)]
            share = sum(reads) / len(reads)
            prefills, decodes = prefills + base * share, decodes + base * (1 - share)
        return prefills, decodes

    def _in_batch(self, account: Account, ledger: Ledger, stay: _Stay) -> None:
        prefill = decode = repeated = 0.0
        for run in stay.runs:
            first = max(run.first, stay.start)
            ns = ledger.shares.cost_of(run.index, first, max(first, min(run.stop, stay.end)))
            if run.prefill <= 0:
                decode += ns
            elif first >= self._evicted_at:
                repeated += ns
            else:
                prefill += ns
        sums, stretch = ledger.between(stay.start, stay.end), (stay.start, stay.end)
        if ledger.timeline.stages > 1:
            more_prefill, more_decode = self._done_meanwhile(ledger, stay)
            prefill = min(prefill + more_prefill, sums[columns.PREFILL] - repeated)
            decode = min(decode + more_decode, sums[columns.DECODE])
        of_prefills, of_decodes = self._base_sat_out(ledger, stay)
        account.own_ns += sums[columns.BASE] - of_prefills - of_decodes + prefill + decode
        account.own_prefill_ns += prefill
        others = sums[columns.PREFILL] + of_prefills - prefill - repeated, sums[columns.DECODE] + of_decodes - decode
        work = BatchWork(*others, repeated)
        for cause, part_of in ledger.in_batch:
            try:
                account.add(cause, part_of(work), None, stretch)
            except Exception as error:
                self.failures.add(cause.name, error)
        own_ns, further = ledger.further_work(sums, stay.runs, *stretch)
        account.own_ns += own_ns
        for cause, ns in further:
            account.add(cause, ns, None, stretch)
