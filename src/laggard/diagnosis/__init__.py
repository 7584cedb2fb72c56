"""Partitions each request's time into its own work, causes and `unexplained`. No I/O and no clock.

`timeline` lays one scheduler's steps end to end, `cost` learns what each should have taken, `ledger` gives each
step's time to the causes, and `verdict` sums the steps that a request lived through. Without steps, `usual` estimates
the own work, and `findings` infers causes from the other requests of the `scene`.
`docs/causes/method.md` has the method.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from laggard.diagnosis.clocks import on_one_clock
from laggard.diagnosis.cost import Experience
from laggard.diagnosis.evidence import Evidence, by_replica
from laggard.diagnosis.findings import Findings
from laggard.diagnosis.front import Front
from laggard.diagnosis.ledger import Ledger
from laggard.diagnosis.scene import Scene
from laggard.diagnosis.timeline import Timeline
from laggard.diagnosis.verdict import VERSION, judge
from laggard.records.rows import UNTIMED, Records, Request, Step, Verdict

__all__ = ["VERSION", "Experience", "diagnose"]


def diagnose(
    records: Records, requests: Iterable[Request] | None = None, experience: Experience | None = None
) -> Iterator[Verdict]:
    """Verdicts on `requests` (by default all that ended), a replica at a time. Rows must be in time order.

    `experience` carries what steps cost from one call to the next, so that a short window is judged by a long one.
    """
    wanted = defaultdict(list)
    for request in records.requests if requests is None else requests:
        if request.finish_reason != UNTIMED:
            wanted[request.replica].append(request)
    for replica, rows in by_replica(records, wanted).items():
        evidence = Evidence(replica, on_one_clock(rows), wanted[replica])
        steps: defaultdict[str, list[Step]] = defaultdict(list)
        for step in rows.steps:
            steps[step.scheduler].append(step)
        known = experience or Experience()
        ledgers = [Ledger(Timeline(evidence, own), known) for own in steps.values()]
        scene = Scene(evidence, [each.timeline for each in ledgers], records.requests, known)
        front, findings = Front(evidence), Findings(scene)
        for request in wanted[replica]:
            ledger = next((each for each in ledgers if each.timeline.knows(request)), None)
            # One that was given up while it waited is in no step, yet met the steps of that time.
            if not ledger and len(ledgers) == 1 and request.outcome != "completed" and request.queued_ns:
                ledger = ledgers[0]
            yield judge(request, ledger, front, findings)
