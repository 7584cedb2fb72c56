"""Lets a rule on an objective allow for requests that are stored late.

The rule is asked again about the moments that those requests belong to. And it is believed about a recovery only as
far as every source is stored.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise

from laggard.alerts.judgements import LANDING_NS, Judgement, Lingering, Moment, Recovery, Trouble
from laggard.records.alerts import Alert
from laggard.records.groups import grouped
from laggard.records.objectives import Count, Objective
from laggard.records.summary import TimeRange
from laggard.records.times import DAY, SECOND
from laggard.runtime.units import lasting, time_span
from laggard.store.queries import objectives
from laggard.store.queries.alerts import newly_stored

LATE_NS = 20 * SECOND  # The rules themselves allow for rows that land this late.
OLDEST_NS = DAY
MAX_MOMENTS = 5000

CountsOf = Callable[[TimeRange, int], list[Count]]  # An objective's counts, in buckets of that length.
Judge = Callable[[Moment], Iterable[Judgement]]
JudgeByCounts = Callable[[CountsOf, Moment], Iterable[Judgement]]


def allowing_for_late_rows(
    rule: JudgeByCounts, objective: Objective, step_ns: int, moment: Moment
) -> Iterator[Judgement]:
    """`step_ns` is so short that the rule misses nothing between two moments."""

    def counts_of(time: TimeRange, bucket_ns: int) -> list[Count]:
        return moment.ask(objectives.counts, objective, time, bucket_ns)

    judge = partial(rule, counts_of)
    said = list(judge(moment))
    if moment.open:
        sources = moment.progress(objective.selection.replica)
        until_ns = min((each.until_ns for each in sources), default=moment.now_ns)
        if until_ns < moment.now_ns - LATE_NS:
            said = list(_as_far_as_stored(judge, moment, until_ns, said))
        elif unjudged := [alert for alert in moment.open if all(each.labels != alert.labels for each in said)]:
            said += _as_traffic_stopped(judge, counts_of, step_ns, moment, unjudged)
    yield from said
    known = [each.labels for each in said if isinstance(each, Trouble)] + [alert.labels for alert in moment.open]
    only_late = moment.now_ns - moment.last_asked_ns < LATE_NS + step_ns
    for stretch in moment.ask(newly_stored, objective, moment.last_asked_ns, LATE_NS if only_late else 0):
        for trouble in _replayed(rule, counts_of, moment, stretch, step_ns):
            if trouble.labels not in known and not moment.was_told(trouble):
                known.append(trouble.labels)
                yield trouble


def _as_far_as_stored(judge: Judge, moment: Moment, until_ns: int, said: list[Judgement]) -> Iterator[Judgement]:
    going_on = [each for each in said if not isinstance(each, Recovery)]
    yield from going_on
    then = list(judge(replace(moment, now_ns=until_ns + LANDING_NS, until_ns=until_ns)))
    for alert in moment.open:
        if not any(each.labels == alert.labels for each in going_on):
            recovery = next((each for each in then if isinstance(each, Recovery) and each.labels == alert.labels), None)
            is_after = recovery and until_ns > (alert.seen_until_ns or alert.starts_ns)
            yield replace(recovery, at_ns=until_ns) if recovery and is_after else Lingering(alert.labels)


def _as_traffic_stopped(
    judge: Judge, counts_of: CountsOf, step_ns: int, moment: Moment, alerts: list[Alert]
) -> list[Judgement]:
    """The last rows of a backlog may show a recovery that no later request confirms."""
    seen_ns = min(alert.seen_until_ns or alert.starts_ns for alert in alerts)
    counts = counts_of(TimeRange(seen_ns, moment.now_ns), max(step_ns, SECOND))
    if not counts or (until_ns := max(each.t_ns for each in counts) + step_ns) > moment.now_ns - LANDING_NS:
        return []
    wanted = [alert.labels for alert in alerts]
    stored = _as_far_as_stored(judge, moment, until_ns, [])
    return [each for each in stored if isinstance(each, Recovery) and each.labels in wanted]


def _replayed(
    rule: JudgeByCounts, counts_of: CountsOf, moment: Moment, stretch: TimeRange, step_ns: int
) -> Iterator[Trouble]:
    """One for each group, from the first moment at which the rule would have fired to the last."""
    first_ns, last_ns = max(stretch.start_ns, moment.now_ns - OLDEST_NS), min(stretch.end_ns + step_ns, moment.now_ns)
    judge = partial(rule, _ReadOnce(counts_of, last_ns))
    found: list[Trouble] = []
    for t_ns in [*range(first_ns, last_ns, max(step_ns, (last_ns - first_ns) // MAX_MOMENTS)), last_ns]:
        resolved = [alert for alert in moment.resolved if (alert.ends_ns or 0) <= t_ns]
        then = replace(moment, now_ns=t_ns, until_ns=t_ns, open=[], resolved=resolved)
        found += [each for each in judge(then) if isinstance(each, Trouble) and not moment.was_told(each)]
    for own in grouped(found, lambda trouble: tuple(trouble.labels.items())).values():
        worst = next((each for each in reversed(own) if each.severity == "page"), own[-1])
        time = TimeRange(min(each.time.start_ns for each in own), max(each.time.end_ns for each in own))
        late_ns = moment.now_ns - own[0].time.end_ns
        has_breaks = any(before.time.end_ns < after.time.start_ns for before, after in pairwise(own))
        when = f"That was {'the last of several, ' if has_breaks else ''}from {time_span(*time)}"
        summary = f"{worst.summary} {when}, and Laggard learned of it {lasting(late_ns)} late."
        yield replace(worst, summary=summary, time=time, is_late=True)


class _ReadOnce:
    """Answers for all moments from one question for each size of bucket."""

    def __init__(self, counts_of: CountsOf, last_ns: int) -> None:
        self._counts_of, self._last_ns = counts_of, last_ns
        self._read: dict[int, tuple[int, list[Count]]] = {}

    def __call__(self, time: TimeRange, bucket_ns: int) -> list[Count]:
        first_ns = time.start_ns - time.start_ns % bucket_ns
        if bucket_ns not in self._read or first_ns < self._read[bucket_ns][0]:
            counts = self._counts_of(TimeRange(first_ns, self._last_ns), bucket_ns)
            self._read[bucket_ns] = first_ns, sorted(counts, key=lambda count: count.t_ns)
        counts = self._read[bucket_ns][1]
        first, stop = (bisect_left(counts, t_ns, key=lambda count: count.t_ns) for t_ns in (first_ns, time.end_ns))
        return counts[first:stop]
