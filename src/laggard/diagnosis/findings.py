"""Lets the causes that show in requests' own times take their part of an account."""

from collections.abc import Sequence

from laggard.diagnosis.account import Account
from laggard.diagnosis.accountant import Accountant
from laggard.diagnosis.cause import Breakdown, Cause, Finder
from laggard.diagnosis.inferred.traffic import Traffic
from laggard.records.rows import Request
from laggard.records.verdicts import OWN, UNEXPLAINED


class Findings:
    def __init__(self, traffic: Traffic, causes: Sequence[Cause]) -> None:
        self.traffic, self._causes = traffic, causes
        self._without_steps: list[tuple[Cause, Finder]] = []
        self._with_steps: list[tuple[Cause, Finder]] = []
        for cause in causes:
            with traffic.evidence.failures.isolating(cause.name):
                if cause.infers and (finder := cause.infers(traffic)):
                    self._without_steps.append((cause, finder))
                if cause.finds and (finder := cause.finds(traffic)):
                    self._without_steps.append((cause, finder))
                    self._with_steps.append((cause, finder))

    def add_to(self, accounts: list[Account], accountant: Accountant) -> None:
        if finders := self._with_steps if accountant.ledger else self._without_steps:
            requests = list(accountant.requests)
            waited = list(zip(accountant.entered.tolist(), accountant.served.tolist(), strict=True))
            for account in accounts:
                self._find(finders, account, requests[account.request], waited[account.request], accountant)

    def _find(
        self,
        finders: list[tuple[Cause, Finder]],
        account: Account,
        request: Request,
        waited: tuple[float, float],
        accountant: Accountant,
    ) -> None:
        parts = {name: entry.ns for name, entry in account.entries.items()} | {OWN: account.own_ns}
        parts[UNEXPLAINED] = max(0, account.end - account.start - sum(parts.values()))
        span = account.metric, account.start, account.end, waited
        breakdown = Breakdown(request, *span, parts, account.own_prefill_ns, account.segments, self._causes)
        for cause, finder in finders:
            try:
                findings = list(finder(breakdown))
            except Exception as error:
                accountant.failures_on(account.request).add(cause.name, error)
                continue
            for found in findings:
                wanted_ns = float(found.ns)
                for source in filter(None, (found.taken_from, found.also_from)):
                    if (ns := min(wanted_ns, parts.get(source, 0))) > 0:
                        wanted_ns, parts[source] = wanted_ns - ns, parts[source] - ns
                        parts[cause.name] = parts.get(cause.name, 0) + ns
                        account.move(source, cause, ns, found)
                if found.hides:
                    _add_hidden(account, accountant, *found.hides, parts)


def _add_hidden(account: Account, accountant: Accountant, start: float, end: float, parts: dict[str, float]) -> None:
    hidden = accountant.gap(account.request, start, end)
    for name, entry in hidden.entries.items():
        ns = min(entry.ns, parts[UNEXPLAINED])
        parts[UNEXPLAINED], parts[name] = parts[UNEXPLAINED] - ns, parts.get(name, 0) + ns
        account.add(entry.cause, ns, None, None)
    account.own_ns += (own_ns := min(hidden.own_ns, parts[UNEXPLAINED]))
    parts[UNEXPLAINED] -= own_ns
