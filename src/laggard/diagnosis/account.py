"""How one latency of one request is divided among its own work and the causes."""

from dataclasses import dataclass, field

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.diagnosis.cause import Cause, Claim, Found, Metric, OwnWait, Stop
from laggard.diagnosis.inferred.own_work import Segment
from laggard.records.verdicts import OWN, Culprit

LEAST_NS = 1  # Less is rounding dust.

Source = Claim | Stop | Found | OwnWait


@dataclass(slots=True)
class CauseTotal:
    """The time that one cause has in an account."""

    cause: Cause
    ns: float = 0
    sources: list[tuple[Source, float]] = field(default_factory=list)
    stretches: list[tuple[float, float]] = field(default_factory=list)  # Positions at which others are to blame.
    blamed: list[Culprit] | None = None  # Those others, if this part is large enough to look for them.


@dataclass(slots=True)
class Account:
    request: int  # Its place among its accountant's.
    metric: Metric
    start: float
    end: float
    own_ns: float = 0
    own_prefill_ns: float = 0
    engine_ns: float = 0
    present: float = 0  # `engine_ns`, times the requests that were in the engine.
    entries: dict[str, CauseTotal] = field(default_factory=dict)
    segments: list[Segment] = field(default_factory=list)

    def move(self, name: str, cause: Cause, ns: float, source: Source) -> None:
        """Moves time to `cause` from `name`, which is OWN, another cause's name, or UNEXPLAINED."""
        if name == OWN:
            self.own_ns -= ns
        elif entry := self.entries.get(name):
            kept = max(0, 1 - ns / entry.ns)
            entry.ns, entry.sources = entry.ns * kept, [(each, part * kept) for each, part in entry.sources]
        self.add(cause, ns, source, None)

    def add(self, cause: Cause, ns: float, source: Source | None, stretch: tuple[float, float] | None) -> None:
        if ns <= LEAST_NS:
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


class Postings:
    """Time that is yet to be entered in many accounts. Each array has a value for each account."""

    def __init__(self, accounts: int) -> None:
        self.own_ns, self.own_prefill_ns, self.engine_ns, self.present = np.zeros((4, accounts))
        self._kinds: list[tuple[Cause, Source | None]] = []
        self._amounts = [np.empty((5, 0))]

    def add(
        self,
        cause: Cause,
        source: Source | None,
        accounts: Array,
        ns: Array,
        start: Array | int = -1,
        end: Array | int = -1,
    ) -> None:
        """Others are to blame between the positions `start` and `end`, where those are given."""
        if (counts := ns > LEAST_NS).any():
            amounts = np.empty((5, counts.size))
            amounts[0], amounts[1], amounts[2], amounts[3], amounts[4] = accounts, len(self._kinds), ns, start, end
            self._amounts.append(amounts[:, counts])
            self._kinds.append((cause, source))

    def enter_in(self, accounts: list[Account]) -> None:
        totals = (each.tolist() for each in (self.own_ns, self.own_prefill_ns, self.engine_ns, self.present))
        for account, own_ns, own_prefill_ns, engine_ns, present in zip(accounts, *totals, strict=True):
            account.engine_ns, account.present = engine_ns, present
            account.own_ns += own_ns
            account.own_prefill_ns += own_prefill_ns
        amounts = np.hstack(self._amounts)
        amounts = amounts[:, np.lexsort((amounts[3], amounts[0]))]
        for place, kind, ns, start, end in zip(*amounts[:2].astype(int).tolist(), *amounts[2:].tolist(), strict=True):
            cause, source = self._kinds[kind]
            accounts[place].add(cause, ns, source, (start, end) if end >= 0 else None)
