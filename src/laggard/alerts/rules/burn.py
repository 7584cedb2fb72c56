"""An objective with `over` spends its error budget too fast, in a long window and in a short one."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from laggard.alerts.judgements import LANDING_NS, Judgement, Lingering, Moment, Recovery, Rule, Trouble
from laggard.alerts.rules.late import allowing_for_late_rows
from laggard.alerts.rules.missed import MIN_REQUESTS, add_up, labels_of, recovered, trouble
from laggard.records.groups import grouped
from laggard.records.objectives import BurnRule, Count, Objective, burn_rules
from laggard.records.summary import TimeRange
from laggard.records.times import MINUTE, SECOND
from laggard.runtime.units import lasting

NAME = "BudgetBurning"
SHORT_BUCKETS, LONG_BUCKETS = 12, 72
CALM = 0.8  # Of the rate at which the budget just lasts.


def rule(objective: Objective) -> Rule:
    shorts_ns = [burn.short_ns for burn in burn_rules(objective)]
    every_ns = min(max(min(shorts_ns) // 5, 2 * SECOND), MINUTE)
    judge = partial(allowing_for_late_rows, partial(_judge, objective), objective, max(min(shorts_ns) // 2, every_ns))
    return Rule(NAME, judge, every_ns, max(*shorts_ns, 10 * MINUTE), subject=objective.text)


def _judge(objective: Objective, moment: Moment) -> Iterator[Judgement]:
    burns = burn_rules(objective)
    shorts = {burn: _counts(objective, moment, burn.short_ns, SHORT_BUCKETS) for burn in burns}
    said: dict[str, Trouble] = {}
    for burn, short in shorts.items():
        said = dict(_burning(objective, burn, short, moment)) | said  # The fastest speaks for a group.
    # An incident ends by the longest short window of its own severity.
    for severity, burn in {burn.severity: burn for burn in burns}.items():
        for group, counts in shorts[burn].items():
            labels, seen = labels_of(objective, group), add_up(counts)
            if group in said or not (incident := moment.incident(labels)) or incident.severity != severity:
                continue
            if seen.share > CALM * objective.allowed:
                yield Lingering(labels)
            elif seen.total >= MIN_REQUESTS and counts[-1].t_ns - counts[0].t_ns >= burn.short_ns // 2:
                yield Recovery(labels, recovered(objective, seen, burn.short_ns))
    yield from said.values()


def _counts(objective: Objective, moment: Moment, length_ns: int, buckets: int) -> dict[str, list[Count]]:
    counts = moment.facts.counts(objective, moment.last(length_ns + LANDING_NS), length_ns // buckets)
    # What an earlier incident spent lingers in the windows, and must not open another.
    fresh = {}
    for group, own in grouped(counts, lambda count: count.group).items():
        resolved_ns = moment.resolved_ns(labels_of(objective, group))
        fresh[group] = [count for count in own if count.t_ns >= resolved_ns]
    return fresh


def _burning(
    objective: Objective, burn: BurnRule, short: dict[str, list[Count]], moment: Moment
) -> Iterator[tuple[str, Trouble]]:
    """The groups for which it would be news."""
    suspects = set()
    for group, counts in short.items():
        incident = moment.incident(labels_of(objective, group))
        is_news = not incident or (incident.severity, burn.severity) == ("ticket", "page")
        if is_news and _rate(objective, counts, burn.short_ns, moment.now_ns) >= burn.rate:
            suspects.add(group)
    for group, counts in _counts(objective, moment, burn.long_ns, LONG_BUCKETS).items() if suspects else ():
        rate, seen = _rate(objective, counts, burn.long_ns, moment.now_ns), add_up(counts)
        if group in suspects and rate >= burn.rate and seen.total >= MIN_REQUESTS and seen.is_over(objective.allowed):
            time = TimeRange(max(counts[0].t_ns, moment.now_ns - burn.long_ns), moment.now_ns + 1)
            what = f"has a burn rate of {rate:.1f} over {lasting(burn.long_ns)}"
            yield group, replace(trouble(objective, group, what, seen, time), severity=burn.severity)


def _rate(objective: Objective, counts: list[Count], length_ns: int, now_ns: int) -> float:
    """The part of the window before the first request counts as just as busy, and faultless."""
    covered = min((now_ns - counts[0].t_ns) / length_ns, 1) if counts else 0
    return add_up(counts).share * covered / objective.allowed
