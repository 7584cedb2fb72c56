"""Lets the causes that show in requests' own times take their part of an account."""

from laggard.diagnosis.account import Account, Accountant
from laggard.diagnosis.cause import Breakdown, Cause, Finder
from laggard.diagnosis.causes import CAUSES
from laggard.diagnosis.inferred.traffic import Traffic
from laggard.records.verdicts import OWN, UNEXPLAINED


class Findings:
    def __init__(self, traffic: Traffic) -> None:
        self.traffic = traffic
        self._finders: list[tuple[Cause, Finder]] = []
        for cause in CAUSES:
            with traffic.evidence.failures.isolating(cause.name):
                if cause.finds and (finder := cause.finds(traffic)):
                    self._finders.append((cause, finder))
        # A cause that steps can show is inferred only where there are none.
        self._beside_steps = [(cause, finder) for cause, finder in self._finders if not cause.blames]

    def add_to(self, account: Account, case: Accountant) -> Account:
        if not (finders := self._beside_steps if case.has_steps else self._finders):
            return account
        parts = {name: entry.ns for name, entry in account.entries.items()} | {OWN: account.own_ns}
        parts[UNEXPLAINED] = max(0, account.end - account.start - sum(parts.values()))
        span = account.start, account.end, case.waited
        breakdown = Breakdown(case.request, account.metric, *span, parts, account.own_prefill_ns, account.segments)
        for cause, finder in finders:
            try:
                findings = list(finder(breakdown))
            except Exception as error:
                case.failures.add(cause.name, error)
                continue
            for found in findings:
                wanted_ns = float(found.ns)
                for source in filter(None, (found.taken_from, found.also_from)):
                    if (ns := min(wanted_ns, parts.get(source, 0))) > 0:
                        wanted_ns, parts[source] = wanted_ns - ns, parts[source] - ns
                        parts[cause.name] = parts.get(cause.name, 0) + ns
                        account.move(source, cause, ns, found)
        return account
