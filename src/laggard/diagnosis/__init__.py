"""Partitions each request's time into its own work, causes and `unexplained`. No I/O and no clock.

With steps, `model.timeline` lays one scheduler's steps end to end, `model.cost` learns what each should have taken,
and `model.ledger` gives each step's time to the causes. Without steps, `inferred` estimates the own work from the
other requests. Either way `account` adds up one request's time, and `verdict` makes its row. Each cause is a file in
`causes`, and `cause` has the hooks that it may use. `docs/causes/method.md` has the method.
"""

from collections.abc import Callable, Iterable, Iterator

from laggard.diagnosis.causes import CAUSES
from laggard.diagnosis.clocks import on_one_clock
from laggard.diagnosis.evidence import Evidence, by_replica
from laggard.diagnosis.failures import WHOLE_DIAGNOSIS, Failures
from laggard.diagnosis.findings import Findings
from laggard.diagnosis.front_end import FrontEnd
from laggard.diagnosis.inferred.traffic import Traffic
from laggard.diagnosis.model.history import EngineHistory
from laggard.diagnosis.model.ledger import Ledger
from laggard.diagnosis.model.timeline import Timeline
from laggard.diagnosis.verdict import VERSION, judge, unexplained
from laggard.records.groups import grouped
from laggard.records.rows import UNTIMED, Records, Request, Verdict

__all__ = ["VERSION", "EngineHistory", "diagnose"]


def diagnose(
    records: Records, requests: Iterable[Request] | None = None, history: EngineHistory | None = None
) -> Iterator[Verdict]:
    """Verdicts on `requests` (by default all that ended), a replica at a time. Rows must be in time order.

    `history` carries what steps cost from one call to the next, so that a short window is judged by a long one.
    """
    timed = (each for each in (records.requests if requests is None else requests) if each.finish_reason != UNTIMED)
    wanted = grouped(timed, lambda request: request.replica)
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
            yield verdict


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
