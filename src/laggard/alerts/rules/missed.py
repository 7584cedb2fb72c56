"""What the two rules on objectives share."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Literal, NamedTuple

from laggard.alerts.chance import at_least
from laggard.alerts.judgements import Labels, Trouble
from laggard.alerts.words import percent
from laggard.records.objectives import Count, Objective
from laggard.records.selection import NAMES
from laggard.records.summary import TimeRange
from laggard.runtime.units import lasting

MIN_REQUESTS = 20
MIN_BAD = 3
CHANCE = 1e-4
_TAILS: dict[str, Literal["ttft", "max_gap"]] = {
    **dict.fromkeys(("ttft", "queue", "prefill"), "ttft"),
    **dict.fromkeys(("itl", "max_gap"), "max_gap"),
}


class Totals(NamedTuple):
    """Several counts of an objective, added up."""

    total: int
    bad: int
    failed: int

    @property
    def share(self) -> float:
        return self.bad / self.total if self.total else 0.0

    def is_over(self, allowed: float, chance: float = CHANCE) -> bool:
        return self.bad >= MIN_BAD and self.share > allowed and at_least(self.bad, self.total, allowed) < chance


def add_up(counts: Iterable[Count]) -> Totals:
    total = bad = failed = 0
    for count in counts:
        total, bad, failed = total + count.total, bad + count.bad, failed + count.failed
    return Totals(total, bad, failed)


def labels_of(objective: Objective, group: str) -> Labels:
    named = {name: value for name in NAMES if (value := getattr(objective.selection, name))}
    return {"objective": objective.text, **named, **({objective.by: group} if objective.by else {})}


def figures(objective: Objective, seen: Totals, length_ns: int) -> str:
    things = "gaps" if objective.metric == "itl" else "requests"
    return (
        f"{seen.bad:,} of {seen.total:,} {things} ({percent(seen.share)}) missed it in {lasting(length_ns)}; "
        f"the objective allows {percent(objective.allowed)}"
    )


def recovered(objective: Objective, seen: Totals, length_ns: int) -> str:
    return f"Now {figures(objective, seen, length_ns)}."


def trouble(objective: Objective, group: str, what: str, seen: Totals, time: TimeRange) -> Trouble:
    where = f" for {objective.by} {group or '(none)'}" if objective.by else ""
    summary = f"{objective.text} {what}{where}: {figures(objective, seen, time.end_ns - time.start_ns)}."
    metric: Literal["e2e", "ttft", "max_gap"] = _TAILS.get(objective.metric) or "e2e"
    labels, selection = labels_of(objective, group), objective.selection_of(group)
    found = Trouble(labels, summary, time, selection=selection, metric=metric, part=objective.metric)
    if 2 * seen.failed <= seen.bad:
        return replace(found, page="flow" if objective.of_flows else "")
    return replace(
        found,
        description=f"{percent(seen.failed / seen.bad)} of those that missed it failed.",
        cause="failed_requests",
        advice="The overview lists the reasons for the failures. Read the engine's log for that time.",
    )
