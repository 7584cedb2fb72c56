"""Partitions each request's time into its own work, causes and `unexplained`. No I/O and no clock.

With steps, `model.timeline` lays one scheduler's steps end to end, `model.cost` learns what each should have taken,
and `model.ledger` gives each step's time to the causes. Without steps, `inferred` estimates the own work from the
other requests. Either way `accountant` adds up requests' time, and `verdict` makes their rows. Each cause is a file in
`causes`, and `cause` has the hooks that it may use. `docs/causes/method.md` has the method.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from laggard.diagnosis.accountant import Accountant
from laggard.diagnosis.arrays import Array
from laggard.diagnosis.causes import CAUSES
from laggard.diagnosis.clocks import on_one_clock
from laggard.diagnosis.columns import Columns, Tables
from laggard.diagnosis.evidence import Evidence, by_replica
from laggard.diagnosis.failures import WHOLE_DIAGNOSIS, Failures
from laggard.diagnosis.findings import Findings
from laggard.diagnosis.front_end import FrontEnd
from laggard.diagnosis.inferred.traffic import Traffic
from laggard.diagnosis.legs import of_both_legs
from laggard.diagnosis.model.history import EngineHistory
from laggard.diagnosis.model.ledger import Ledger
from laggard.diagnosis.model.timeline import Timeline
from laggard.diagnosis.verdict import VERSION, judge, unexplained
from laggard.records.legs import (
    LegName,
    as_its_engine_saw,
    decode_leg,
    has_legs,
    lacks_decode_leg,
    leg_name,
    prefill_leg_name,
)
from laggard.records.rows import UNTIMED, Records, Request, Verdict

__all__ = ["VERSION", "EngineHistory", "diagnose"]
AT_ONCE = 2000  # Requests whose accounts are in memory together.


def diagnose(
    records: Records | Tables,
    requests: Iterable[Request] | None = None,
    history: EngineHistory | None = None,
    on_legs: Mapping[LegName, Verdict] = {},
) -> Iterator[Verdict]:
    """Verdicts on `requests` (by default all that ended), a replica at a time. Rows must be in time order.

    `history` carries what steps cost from one call to the next, so that a short window is judged by a long one.
    A call's prefill leg is judged here if it is in `records.legs`. Otherwise `on_legs` may have the verdict on it.
    """
    tables = Tables.of(records)
    timed = (
        tables.requests if requests is None else Columns.of(requests if isinstance(requests, Sequence) else [*requests])
    )
    timed = timed.take(~timed.equal("finish_reason", UNTIMED))
    if tables.legs or tables.requests.ints(has_legs).any():
        seen = Columns.joined(tables.requests.items(as_its_engine_saw), tables.legs)
        tables = replace(tables, requests=seen.take(np.argsort(seen.ints("end_ns"), kind="stable")))
    if not (calls := timed.take(timed.ints(has_legs) > 0)):
        yield from (verdict for _, verdict in _by_own_replica(tables, timed, history))
        return
    asked, needed = [each for each in timed if not has_legs(each)], set(map(prefill_leg_name, calls))
    unasked = needed.difference(map(leg_name, asked))
    decode_legs = {id(call): decode_leg(call) for call in calls if not lacks_decode_leg(call)}
    rows = [*asked, *(leg for leg in tables.legs if leg_name(leg) in unasked), *decode_legs.values()]
    verdicts = {id(row): verdict for row, verdict in _by_own_replica(tables, Columns.of(rows), history)}
    here = {leg_name(row): verdicts[id(row)] for row in rows if row.leg == "prefill"}
    yield from (verdicts[id(each)] for each in asked)
    failures = Failures()
    for call in calls:
        name, decode = prefill_leg_name(call), decode_legs.get(id(call))
        try:
            whole = of_both_legs(call, here.get(name) or on_legs.get(name), verdicts[id(decode)] if decode else None)
        except Exception as error:
            failures.add(WHOLE_DIAGNOSIS, error)
            whole = unexplained(call)
        yield whole


def _by_own_replica(
    tables: Tables, requests: Columns[Request], history: EngineHistory | None
) -> Iterator[tuple[Request, Verdict]]:
    wanted = requests.grouped("replica")
    for replica, rows in by_replica(tables, wanted).items():
        own, failures, of_replica = wanted[replica], Failures(), None
        with failures.isolating(WHOLE_DIAGNOSIS):
            of_replica = _Judge(Evidence(replica, on_one_clock(rows), own), tables.requests, history or EngineHistory())
        for first in range(0, len(own), AT_ONCE):
            some = own[first : first + AT_ONCE]
            yield from zip(some, of_replica.verdicts(some) if of_replica else map(unexplained, some), strict=True)


class _Judge:
    """Makes the verdicts on one replica's requests."""

    def __init__(self, evidence: Evidence, everyone: Columns[Request], history: EngineHistory) -> None:
        steps = evidence.records.steps.grouped("scheduler")
        self._ledgers = [Ledger(Timeline(evidence, own), history, CAUSES) for own in steps.values()]
        self._traffic = Traffic(evidence, [each.timeline for each in self._ledgers], everyone, history)
        self._front_end, self._findings = FrontEnd(evidence, CAUSES), Findings(self._traffic, CAUSES)

    def verdicts(self, requests: Columns[Request]) -> list[Verdict]:
        """A request on which the shared code fails is found by halving, so that it costs only its own verdict."""
        try:
            return self._verdicts(requests)
        except Exception as error:
            Failures().add(WHOLE_DIAGNOSIS, error)
        if not (half := len(requests) // 2):
            return [unexplained(requests[0])]
        return self.verdicts(requests[:half]) + self.verdicts(requests[half:])

    def _verdicts(self, requests: Columns[Request]) -> list[Verdict]:
        verdicts, ledgers = dict[int, Verdict](), self._ledger_of(requests)
        for number, ledger in enumerate([*self._ledgers, None]):
            if (own := ledgers == number).any():
                accountant = Accountant(requests.take(own), ledger, self._front_end, self._traffic)
                verdicts.update(zip(np.flatnonzero(own).tolist(), judge(accountant, self._findings), strict=True))
        return [verdicts[place] for place in range(len(requests))]

    def _ledger_of(self, requests: Columns[Request]) -> Array:
        """For each request, the index of the first ledger whose steps it was in, or else the number of ledgers."""
        knows = [each.timeline.knows_each(requests) for each in self._ledgers]
        if len(knows) == 1:  # One that was given up while it waited is in no step, yet met the steps of that time.
            knows[0] |= ~requests.equal("outcome", "completed") & (requests.ints("queued_ns") > 0)
        return np.asarray(np.argmax([*knows, np.ones(len(requests), dtype=bool)], axis=0))
