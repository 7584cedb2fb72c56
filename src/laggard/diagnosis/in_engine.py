"""Divides stretches of requests' time in the engine by the ledger of its steps, all stretches at once."""

from typing import NamedTuple

import numpy as np

from laggard.diagnosis.account import Postings
from laggard.diagnosis.arrays import Array, begins_anew, most_before
from laggard.diagnosis.cause import BatchWork
from laggard.diagnosis.model.cost import OptionTerm
from laggard.diagnosis.model.ledger import BASE, DECODE, PREFILL, PRESENT, TIME, Ledger
from laggard.diagnosis.model.turns import Turns


class Stretches(NamedTuple):
    """Each lies between two positions, and is a part of one account of one request."""

    account: Array
    request: Array
    start: Array
    end: Array

    def take(self, chosen: Array) -> "Stretches":
        return Stretches(*(each[chosen] for each in self))


def divide(stretches: Stretches, ledger: Ledger, turns: Turns, postings: Postings) -> None:
    sums = ledger.between(stretches.start, stretches.end)
    np.add.at(postings.engine_ns, stretches.account, sums[TIME])
    np.add.at(postings.present, stretches.account, sums[PRESENT])
    for cause, claim, ns in ledger.was_held(sums):
        postings.add(cause, claim, stretches.account, ns)

    turn, within = turns.of(stretches.request)
    first = np.maximum(turns.under_way_from[turn], stretches.start[within])
    last = np.minimum(turns.until[turn], stretches.end[within])
    turn, within, first, last = (each[first < last] for each in (turn, within, first, last))
    # A stay is an unbroken stretch in the batch, between its turns, or on its way through a pipeline.
    free_from = np.maximum(most_before(last, within), stretches.start[within])
    opens = begins_anew(within) | (first > free_from)
    stays = stretches.take(within[opens])._replace(start=first[opens], end=np.zeros(opens.sum()))
    np.maximum.at(stays.end, stay := np.cumsum(opens) - 1, last)
    _InBatch(stays, turns, turn, stay, ledger).post(postings)

    after = stretches._replace(start=stretches.start.copy())
    np.maximum.at(after.start, within, last)
    before = stays._replace(start=free_from[opens], end=stays.start)
    until_tick = np.append(ledger.timeline.runs.first[turns.run[turn[opens]]], np.ceil(after.end).astype(int))
    _left_out(Stretches(*map(np.append, before, after)), until_tick, turns, ledger, postings)


def _left_out(waits: Stretches, until_tick: Array, turns: Turns, ledger: Ledger, postings: Postings) -> None:
    lately = np.clip(ledger.timeline.too_late_from(until_tick), waits.start, waits.end)
    was_evicted = (waits.end > turns.evicted_at[waits.request]) & (ledger.after_eviction is not None)
    for part, is_brief in ((waits._replace(end=lately), False), (waits._replace(start=lately), True)):
        part, evicted = part.take(lasts := part.start < part.end), was_evicted[lasts]
        for cause, claim, ns in ledger.waited(ledger.between(part.start, part.end)):
            if is_brief or not claim.brief:
                postings.add(cause, claim, part.account, ns * ~evicted, part.start, part.end)
                if ledger.after_eviction and evicted.any():
                    postings.add(ledger.after_eviction, None, part.account, ns * evicted, part.start, part.end)


class _InBatch:
    """The work in the steps of some stays. `turn` lists their turns, and `stay` gives each turn's stay."""

    def __init__(self, stays: Stretches, turns: Turns, turn: Array, stay: Array, ledger: Ledger) -> None:
        self._stays, self._stay, self._ledger, runs = stays, stay, ledger, ledger.timeline.runs
        self._run, self._under_way_from = turns.run[turn], turns.under_way_from[turn]
        self._first, self._stop, self._reads = runs.first[self._run], runs.stop[self._run], runs.prefill[self._run] > 0
        self._start, self._end = stays.start[stay], stays.end[stay]
        self._evicted_at = turns.evicted_at[stays.request[stay]]
        self._sums = ledger.between(stays.start, stays.end)

    def post(self, postings: Postings) -> None:
        ledger, stays, sums, reads = self._ledger, self._stays, self._sums, self._reads
        first = np.maximum(self._first, self._start)
        ns = ledger.shares.cost_of(self._run, first, np.maximum(first, np.minimum(self._stop, self._end)))
        again = reads & (first >= self._evicted_at)
        prefill, decode, repeated = (self._by_stay(ns * kind) for kind in (reads & ~again, ~reads, again))
        if ledger.timeline.stages > 1:
            more_prefill, more_decode = self._done_meanwhile()
            prefill = np.minimum(prefill + more_prefill, sums[PREFILL] - repeated)
            decode = np.minimum(decode + more_decode, sums[DECODE])
        of_prefills, of_decodes = self._base_sat_out()
        own_ns = sums[BASE] - of_prefills - of_decodes + prefill + decode
        work = BatchWork(sums[PREFILL] + of_prefills - prefill - repeated, sums[DECODE] + of_decodes - decode, repeated)
        for cause, part_of in ledger.in_batch:
            with ledger.timeline.evidence.failures.isolating(cause.name):
                postings.add(cause, None, stays.account, part_of(work), stays.start, stays.end)
        for (cause, term, price), ns in ledger.further_work(sums):
            asked_ns = self._asked_for(term, price, ns) if isinstance(term, OptionTerm) else 0
            own_ns += asked_ns
            postings.add(cause, None, stays.account, ns - asked_ns, stays.start, stays.end)
        np.add.at(postings.own_ns, stays.account, own_ns)
        np.add.at(postings.own_prefill_ns, stays.account, prefill)

    def _by_stay(self, values: Array) -> Array:
        return np.bincount(self._stay, values, self._stays.start.size).astype(float)

    def _asked_for(self, term: OptionTerm, price: float, ns: Array) -> Array:
        """The part of what an option added that the stay's own runs asked for."""
        asked = self._ledger.timeline.runs.asked[self._run, term.option]
        if term.per != "asker":  # Alone it would have switched that path on too.
            return np.asarray(ns * (self._by_stay(asked) > 0))
        within = np.maximum(self._first, self._start), np.minimum(self._stop, self._end)
        return np.asarray(price * self._by_stay(asked * self._ledger.shares.ticks_between(*within)) * (ns != 0))

    def _done_meanwhile(self) -> tuple[Array, Array]:
        """Its own prefill and decodes in the earlier stages, while the steps ahead of it passed the later ones."""
        ledger, first = self._ledger, self._first
        shown = ledger.shares.cost_of(self._run, first, first + 1)
        hidden = (shown / ledger.timeline.exposed[first] - shown) * (first > self._start)
        begins = begins_anew(self._stay) & self._reads & (first < np.minimum(self._end, self._evicted_at))
        ahead_ns = np.maximum(ledger.between(self._start, first)[PREFILL], 0)
        return self._by_stay(np.minimum(hidden, ahead_ns) * begins), self._by_stay(hidden * ~self._reads)

    def _base_sat_out(self) -> tuple[Array, Array]:
        """The base cost of the steps that it was not in: those that read prompts, and the others."""
        stays, ledger = self._stays, self._ledger
        np.maximum.at(last_stop := stays.start.copy(), self._stay, self._stop)
        stay = np.append(self._stay, np.arange(last_stop.size))
        start = np.append(np.maximum(most_before(self._stop, self._stay), self._start), last_stop)
        end = np.append(np.minimum(self._under_way_from, self._end), stays.end)
        stay, start, end = (each[start < end] for each in (stay, start, end))
        base, first, stop = ledger.between(start, end)[BASE], start.astype(int), np.ceil(end).astype(int)
        reading = np.append(0, np.cumsum(ledger.timeline.reads_prompts))
        share = (reading[stop] - reading[first]) / (stop - first)
        return np.bincount(stay, base * share, last_stop.size), np.bincount(stay, base * (1 - share), last_stop.size)
