"""An objective with `for D` is missed throughout D. Silent for a spike, for two of them, and for thin traffic."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise

from laggard.alerts.chance import at_most
from laggard.alerts.judgements import LANDING_NS, Judgement, Lingering, Moment, Recovery, Rule
from laggard.alerts.rules.late import LATE_NS, allowing_for_late_rows
from laggard.alerts.rules.missed import MIN_REQUESTS, add_up, labels_of, recovered, trouble
from laggard.records.groups import grouped
from laggard.records.objectives import Count, Objective
from laggard.records.summary import TimeRange
from laggard.records.times import MINUTE, SECOND

NAME = "ObjectiveBreached"
BUCKETS = 10  # In D.
MIN_BUCKET_NS = SECOND // 4
MIN_BAD_BUCKETS = 4  # The gaps of one request, or the ends of one backlog, are no independent evidence.
MIN_TO_RECOVER = 10
REST_CHANCE, LULL_CHANCE = 0.02, 1e-3


def rule(objective: Objective, for_ns: int) -> Rule:
    every_ns = min(max(for_ns // 20, SECOND), MINUTE)
    judge = partial(allowing_for_late_rows, partial(_judge, objective, for_ns), objective, max(for_ns // 4, every_ns))
    return Rule(NAME, judge, every_ns, max(3 * for_ns, 10 * MINUTE), subject=objective.text)


def _judge(objective: Objective, for_ns: int, moment: Moment) -> Iterator[Judgement]:
    bucket_ns = max(for_ns // BUCKETS, MIN_BUCKET_NS)
    counts = moment.facts.counts(objective, moment.last(_longest_ns(for_ns) + LATE_NS), bucket_ns)
    for group, own in grouped(counts, lambda count: count.group).items():
        labels = labels_of(objective, group)
        if moment.incident(labels):
            landed_ns = min(max(own[-1].t_ns, moment.now_ns - LATE_NS), moment.now_ns - LANDING_NS)
            lately = [count for count in own if count.t_ns >= landed_ns - 2 * for_ns]
            seen = add_up(lately)
            # Among few requests, even a sound service has a stray bad one.
            if seen.bad > max(objective.allowed * seen.total, 1):
                yield Lingering(labels)
            elif seen.total >= MIN_TO_RECOVER and lately[-1].t_ns - lately[0].t_ns >= for_ns:
                length_ns = lately[-1].t_ns + bucket_ns - lately[0].t_ns
                bad_ns = [count.t_ns + bucket_ns for count in own if count.bad and count.t_ns < lately[0].t_ns]
                since_ns = max(bad_ns, default=own[0].t_ns)
                yield Recovery(labels, recovered(objective, seen, length_ns), since_ns=since_ns)
        elif run := _breach(own, objective.allowed, for_ns, moment.now_ns):
            time = TimeRange(run[0].t_ns, run[-1].t_ns + bucket_ns)
            yield trouble(objective, group, "is breached", add_up(run), time)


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
    whole = add_up(run)
    if whole.total < MIN_REQUESTS or not whole.is_over(allowed) or _has_lull(run, allowed, for_ns):
        return False
    worst = max(_stretches(run, for_ns), key=lambda stretch: add_up(stretch).bad)
    rest = add_up(count for count in run if not worst[0].t_ns <= count.t_ns <= worst[-1].t_ns)
    return rest.is_over(allowed, REST_CHANCE)


def _has_lull(run: list[Count], allowed: float, for_ns: int) -> bool:
    """All of D without a bad request, or a shorter calm that chance does not explain."""
    bad = list(pairwise(n for n, count in enumerate(run) if count.bad))
    if any(run[after].t_ns - run[before].t_ns > for_ns for before, after in bad):
        return True
    clean = [run[before + 1 : after] for before, after in bad if run[after].t_ns - run[before].t_ns > for_ns // 2]
    share, parts = add_up(run).share, map(add_up, [*clean, *_stretches(run, for_ns // 2)])
    return any(part.share <= allowed and at_most(part.bad, part.total, share) < LULL_CHANCE for part in parts)


def _stretches(run: list[Count], length_ns: int) -> Iterator[list[Count]]:
    """One from each bucket on. Those that the run's end cuts short end with its last bad request."""
    for n, first in enumerate(run):
        yield [count for count in run[n:] if count.t_ns < first.t_ns + length_ns]
