"""Partitions each request's time into its own work, causes and `unexplained`. No I/O and no clock.

With steps, `model.timeline` lays one scheduler's steps end to end, `model.cost` learns what each should have taken,
and `model.ledger` gives each step's time to the causes. Without steps, `inferred` estimates the own work from the
other requests. Either way `account` adds up one request's time, and `verdict` makes its row. Each cause is a file in
`causes`, and `cause` has the hooks that it may use. `docs/causes/method.md` has the method.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from laggard.diagnosis.causes import CAUSES
from laggard.diagnosis.clocks import on_one_clock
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
from laggard.records.groups import grouped
from laggard.records.legs import (
    LegName,
    as_engines_saw,
    decode_leg,
    has_legs,
    lacks_decode_leg,
    leg_name,
    prefill_leg_name,
)
from laggard.records.rows import UNTIMED, Records, Request, Verdict

__all__ = ["VERSION", "EngineHistory", "diagnose"]


def diagnose(
    records: Records,
    requests: Iterable[Request] | None = None,
    history: EngineHistory | None = None,
    on_legs: Mapping[LegName, Verdict] = {},
) -> Iterator[Verdict]:
    """Verdicts on `requests` (by default all that ended), a replica at a time. Rows must be in time order.

    `history` carries what steps cost from one call to the next, so that a short window is judged by a long one.
    A call's prefill leg is judged here if it is in `records.legs`. Otherwise `on_legs` may have the verdict on it.
    """
    timed = [each for each in (records.requests if requests is None else requests) if each.finish_reason != UNTIMED]
    if records.legs or any(map(has_legs, records.requests)):
        seen = sorted([*as_engines_saw(records.requests), *records.legs], key=lambda request: request.end_ns)
        records = replace(records, requests=seen)
    if not (calls := list(filter(has_legs, timed))):
        yield from (verdict for _, verdict in _by_own_replica(records, timed, history))
        return
    asked, needed = [each for each in timed if not has_legs(each)], set(map(prefill_leg_name, calls))
    unasked = needed.difference(map(leg_name, asked))
    decode_legs = {id(call): decode_leg(call) for call in calls if not lacks_decode_leg(call)}
    rows = [*asked, *(leg for leg in records.legs if leg_name(leg) in unasked), *decode_legs.values()]
    verdicts = {id(row): verdict for row, verdict in _by_own_replica(records, rows, history)}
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
    records: Records, requests: list[Request], history: EngineHistory | None
) -> Iterator[tuple[Request, Verdict]]:
    wanted = grouped(requests, lambda request: request.replica)
    for replica, rows in by_replica(records, wanted).items():
        failures = Failures()
        judge_one: Callable[[Request], Verdict] = unexplained
        with failures.isolating(WHOLE_DIAGNOSIS):
            judge_one = _judge_by(Evidence(replica, on_one_clock(rows), wanted[replica]), records.requests, history)
        for request in wanted[replica]:
            try:
                verdict = judge_one(request)
            except Exception as error:
                failures.add(WHOLE_DIAGNOSIS, error)
                verdict = unexplained(request)
            yield request, verdict


def _judge_by(
    evidence: Evidence, everyone: list[Request], history: EngineHistory | None
) -> Callable[[Request], Verdict]:
    known = history or EngineHistory()
    steps = grouped(evidence.records.steps, lambda step: step.scheduler)
    ledgers = [Ledger(Timeline(evidence, own), known, CAUSES) for own in steps.values()]
    traffic = Traffic(evidence, [each.timeline for each in ledgers], everyone, known)
    front_end, findings = FrontEnd(evidence, CAUSES), Findings(traffic, CAUSES)

    def judge_one(request: Request) -> Verdict:
        ledger = next((each for each in ledgers if each.timeline.knows(request)), None)
        # One that was given up while it waited is in no step, yet met the steps of that time.
        if not ledger and len(ledgers) == 1 and request.outcome != "completed" and request.queued_ns:
            ledger = ledgers[0]
        return judge(request, ledger, front_end, findings)

    return judge_one
