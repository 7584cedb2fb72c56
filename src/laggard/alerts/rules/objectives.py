"""The two rules on objectives: a sustained breach, and a budget that burns."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from laggard.alerts.judgements import (
    FAILED,
    LANDING_NS,
    Judgement,
    Labels,
    Lingering,
    Moment,
    Recovery,
    Rule,
    Trouble,
    percent,
)
from laggard.alerts.rules.late import LATE_NS, CountsOf, allowing_for_late_rows
from laggard.records.groups import grouped
from laggard.records.objectives import BurnRule, Count, Objective, burn_rules, tail_of
from laggard.records.selection import NAMES
from laggard.records.summary import TimeRange
from laggard.records.times import MINUTE, SECOND
from laggard.runtime.units import lasting

MIN_REQUESTS = 20
MIN_BAD = 3
CHANCE = 1e-4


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


def _add_up(counts: Iterable[Count]) -> Totals:
    total = bad = failed = 0
    for count in counts:
        total, bad, failed = total + count.total, bad + count.bad, failed + count.failed
    return Totals(total, bad, failed)


def _labels_of(objective: Objective, group: str) -> Labels:
    named = {name: value for name in NAMES if (value := getattr(objective.selection, name))}
    return {"objective": objective.text, **named, **({objective.by: group} if objective.by else {})}


def _figures(objective: Objective, seen: Totals, length_ns: int) -> str:
    things = "gaps" if objective.metric == "itl" else "requests"
    return (
        f"{seen.bad:,} of {seen.total:,} {things} ({percent(seen.share)}) missed it in {lasting(length_ns)}; "
        f"the objective allows {percent(objective.allowed)}"
    )


def _recovered(objective: Objective, seen: Totals, length_ns: int) -> str:
    return f"Now {_figures(objective, seen, length_ns)}."


def _trouble(objective: Objective, group: str, what: str, seen: Totals, time: TimeRange) -> Trouble:
    where = f" for {objective.by} {group or '(none)'}" if objective.by else ""
    summary = f"{objective.text} {what}{where}: {_figures(objective, seen, time.end_ns - time.start_ns)}."
    metric, page = tail_of(objective.metric), "flow" if objective.of_flows else ""
    labels, selection = _labels_of(objective, group), objective.selection_of(group)
    found = Trouble(
        labels, summary, time, selection=selection, metric=metric, part=objective.metric, page=page, objective=objective
    )
    if 2 * seen.failed <= seen.bad:
        return found
    return replace(
        found,
        description=f"{percent(seen.failed / seen.bad)} of those that missed it failed.",
        cause=FAILED,
        advice="The overview lists the reasons for the failures. Read the engine's log for that time.",
    )


BREACH_BUCKETS = 10  # In D.
MIN_BUCKET_NS = SECOND // 4
MIN_BAD_BUCKETS = 4  # The gaps of one request, or the ends of one backlog, are no independent evidence.
MIN_TO_RECOVER = 10
REST_CHANCE, LULL_CHANCE = 0.02, 1e-3


def breach_rule(objective: Objective, for_ns: int) -> Rule:
    """An objective with `for D` is missed throughout D. Silent for a spike, for two of them, and for thin traffic."""
    every_ns = min(max(for_ns // 20, SECOND), MINUTE)
    step_ns = max(for_ns // 4, every_ns)
    judge = partial(allowing_for_late_rows, partial(_judge_breach, objective, for_ns), objective, step_ns)
    forget_ns = max(3 * for_ns, 10 * MINUTE)
    return Rule("ObjectiveBreached", judge, every_ns, forget_ns, subject=objective.text, evidence="traffic")


def _judge_breach(objective: Objective, for_ns: int, counts_of: CountsOf, moment: Moment) -> Iterator[Judgement]:
    bucket_ns = max(for_ns // BREACH_BUCKETS, MIN_BUCKET_NS)
    counts = counts_of(moment.last(_longest_ns(for_ns) + LATE_NS), bucket_ns)
    for group, own in grouped(counts, lambda count: count.group).items():
        labels = _labels_of(objective, group)
        if moment.incident(labels):
            landed_ns = min(max(own[-1].t_ns, moment.now_ns - LATE_NS), moment.now_ns - LANDING_NS)
            lately = [count for count in own if count.t_ns >= landed_ns - 2 * for_ns]
            seen = _add_up(lately)
            # Among few requests, even a sound service has a stray bad one.
            if seen.bad > max(objective.allowed * seen.total, 1):
                yield Lingering(labels)
            elif seen.total >= MIN_TO_RECOVER and lately[-1].t_ns - lately[0].t_ns >= for_ns:
                length_ns = lately[-1].t_ns + bucket_ns - lately[0].t_ns
                bad_ns = [count.t_ns + bucket_ns for count in own if count.bad and count.t_ns < lately[0].t_ns]
                since_ns = max(bad_ns, default=own[0].t_ns)
                yield Recovery(labels, _recovered(objective, seen, length_ns), since_ns=since_ns)
        elif run := _breach(own, objective.allowed, for_ns, moment.now_ns):
            time = TimeRange(run[0].t_ns, run[-1].t_ns + bucket_ns)
            yield _trouble(objective, group, "is breached", _add_up(run), time)


def _longest_ns(for_ns: int) -> int:
    return 2 * for_ns + 10 * SECOND


def _breach(counts: list[Count], allowed: float, for_ns: int, now_ns: int) -> list[Count]:
    """The longest stretch, up to the latest bad request, in which it is sustained."""
    bad = [n for n, count in enumerate(counts) if count.bad]
    if not bad or (last_ns := counts[bad[-1]].t_ns) < now_ns - LATE_NS - for_ns // 2:
        return []
    firsts = [n for n in bad[: 1 - MIN_BAD_BUCKETS] if for_ns < last_ns - counts[n].t_ns <= _longest_ns(for_ns)]
    runs = (counts[first : bad[-1] + 1] for first in firsts)
    return next((run for run in runs if _is_sustained(run, allowed, for_ns)), [])


def _is_sustained(run: list[Count], allowed: float, for_ns: int) -> bool:
    """It still shows with the worst stretch of D taken out."""
    whole = _add_up(run)
    if whole.total < MIN_REQUESTS or not whole.is_over(allowed) or _has_lull(run, allowed, for_ns):
        return False
    worst = max(_stretches(run, for_ns), key=lambda stretch: _add_up(stretch).bad)
    rest = _add_up(count for count in run if not worst[0].t_ns <= count.t_ns <= worst[-1].t_ns)
    return rest.is_over(allowed, REST_CHANCE)


def _has_lull(run: list[Count], allowed: float, for_ns: int) -> bool:
    """All of D without a bad request, or a shorter calm that chance does not explain."""
    bad = list(pairwise(n for n, count in enumerate(run) if count.bad))
    if any(run[after].t_ns - run[before].t_ns > for_ns for before, after in bad):
        return True
    clean = [run[before + 1 : after] for before, after in bad if run[after].t_ns - run[before].t_ns > for_ns // 2]
    share, parts = _add_up(run).share, map(_add_up, [*clean, *_stretches(run, for_ns // 2)])
    return any(part.share <= allowed and at_most(part.bad, part.total, share) < LULL_CHANCE for part in parts)


def _stretches(run: list[Count], length_ns: int) -> Iterator[list[Count]]:
    """One from each bucket on. Those that the run's end cuts short end with its last bad request."""
    for n, first in enumerate(run):
        yield [count for count in run[n:] if count.t_ns < first.t_ns + length_ns]


SHORT_BUCKETS, LONG_BUCKETS = 12, 72
CALM_RATE = 0.8  # Of the rate at which the budget just lasts.


def burn_rule(objective: Objective) -> Rule:
    """An objective with `over` spends its error budget too fast, in a long window and in a short one."""
    shorts_ns = [burn.short_ns for burn in burn_rules(objective)]
    every_ns = min(max(min(shorts_ns) // 5, 2 * SECOND), MINUTE)
    step_ns = max(min(shorts_ns) // 2, every_ns)
    judge = partial(allowing_for_late_rows, partial(_judge_burn, objective), objective, step_ns)
    return Rule(
        "BudgetBurning", judge, every_ns, max(*shorts_ns, 10 * MINUTE), subject=objective.text, evidence="traffic"
    )


def _judge_burn(objective: Objective, counts_of: CountsOf, moment: Moment) -> Iterator[Judgement]:
    burns = burn_rules(objective)
    shorts = {burn: _window(objective, counts_of, moment, burn.short_ns, SHORT_BUCKETS) for burn in burns}
    said: dict[str, Trouble] = {}
    for burn, short in shorts.items():
        said = dict(_burning(objective, counts_of, moment, burn, short)) | said  # The fastest speaks for a group.
    # An incident ends by the longest short window of its own severity.
    for severity, burn in {burn.severity: burn for burn in burns}.items():
        for group, counts in shorts[burn].items():
            labels, seen = _labels_of(objective, group), _add_up(counts)
            if group in said or not (incident := moment.incident(labels)) or incident.severity != severity:
                continue
            if seen.share > CALM_RATE * objective.allowed:
                yield Lingering(labels)
            elif seen.total >= MIN_REQUESTS and counts[-1].t_ns - counts[0].t_ns >= burn.short_ns // 2:
                yield Recovery(labels, _recovered(objective, seen, burn.short_ns))
    yield from said.values()


def _window(
    objective: Objective, counts_of: CountsOf, moment: Moment, length_ns: int, buckets: int
) -> dict[str, list[Count]]:
    counts = counts_of(moment.last(length_ns + LANDING_NS), length_ns // buckets)
    # What an earlier incident spent lingers in the windows, and must not open another.
    fresh = {}
    for group, own in grouped(counts, lambda count: count.group).items():
        resolved_ns = moment.resolved_ns(_labels_of(objective, group))
        fresh[group] = [count for count in own if count.t_ns >= resolved_ns]
    return fresh


def _burning(
    objective: Objective, counts_of: CountsOf, moment: Moment, burn: BurnRule, short: dict[str, list[Count]]
) -> Iterator[tuple[str, Trouble]]:
    """The groups for which it would be news."""
    suspects = set()
    for group, counts in short.items():
        incident = moment.incident(_labels_of(objective, group))
        is_news = not incident or (incident.severity, burn.severity) == ("ticket", "page")
        if is_news and _rate(objective, counts, burn.short_ns, moment.now_ns) >= burn.rate:
            suspects.add(group)
    if not suspects:
        return
    for group, counts in _window(objective, counts_of, moment, burn.long_ns, LONG_BUCKETS).items():
        rate, seen = _rate(objective, counts, burn.long_ns, moment.now_ns), _add_up(counts)
        if group in suspects and rate >= burn.rate and seen.total >= MIN_REQUESTS and seen.is_over(objective.allowed):
            time = TimeRange(max(counts[0].t_ns, moment.now_ns - burn.long_ns), moment.now_ns + 1)
            what = f"has a burn rate of {rate:.1f} over {lasting(burn.long_ns)}"
            yield group, replace(_trouble(objective, group, what, seen, time), severity=burn.severity)


def _rate(objective: Objective, counts: list[Count], length_ns: int, now_ns: int) -> float:
    """The part of the window before the first request counts as just as busy, and faultless."""
    covered = min((now_ns - counts[0].t_ns) / length_ns, 1) if counts else 0
    return _add_up(counts).share * covered / objective.allowed


def at_least(bad: int, total: int, share: float) -> float:
    """The chance of `bad` or more among `total`, if each is bad with the chance `share`."""
    if bad <= 0 or share >= 1:
        return 1.0
    if bad > total or share <= 0:
        return 0.0
    if bad < (total + 1) * share - 1:
        return 1 - at_most(bad - 1, total, share)
    ways = math.lgamma(total + 1) - math.lgamma(bad + 1) - math.lgamma(total - bad + 1)
    chance = term = math.exp(ways + bad * math.log(share) + (total - bad) * math.log1p(-share))
    for n in range(bad, total):
        term *= (total - n) / (n + 1) * share / (1 - share)
        chance += term
        if term <= 1e-9 * chance:
            break
    return min(chance, 1.0)


def at_most(bad: int, total: int, share: float) -> float:
    return at_least(total - bad, total, 1 - share)
