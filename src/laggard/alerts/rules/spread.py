"""P99 pulls away from P90, against the model's own past week. Silent when all slow down, or an objective is missed."""

from collections.abc import Iterator, Sequence
from functools import partial

from laggard.alerts.judgements import Judgement, Lingering, Moment, Recovery, Rule, Trouble
from laggard.records.groups import grouped
from laggard.records.objectives import Objective
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.records.times import HOUR, MINUTE
from laggard.reports.figures import enough_for
from laggard.runtime.units import duration, lasting
from laggard.store.queries.alerts import Tail, tails
from laggard.store.queries.objectives import counts

PART_NS, PARTS = 5 * MINUTE, 3
HISTORY_NS = 7 * 24 * HOUR
MIN_HOURS = 3
USUAL_LEVEL = 0.9  # Among the hours, so that the daily peak is usual.
WIDER, CALM = 2.0, 1.5  # Times the usual ratio.
MIN_GAP_MS = 10


def rule(objectives: Sequence[Objective]) -> Rule:
    return Rule("TailPullingAway", partial(_judge, objectives), every_ns=PART_NS, forget_ns=HOUR)


def _judge(objectives: Sequence[Objective], moment: Moment) -> Iterator[Judgement]:
    end_ns = moment.now_ns // PART_NS * PART_NS
    time = TimeRange(end_ns - PARTS * PART_NS, end_ns)
    lately = {key: parts for key, parts in _tails(moment, time, PART_NS).items() if len(parts) == PARTS}
    if not lately:
        return
    # The hours of an open incident are left out, or it would come to look usual.
    until_ns = min([time.start_ns, *(alert.starts_ns - (PARTS + 1) * PART_NS for alert in moment.open)]) // HOUR * HOUR
    history = _tails(moment, TimeRange(until_ns - HISTORY_NS, until_ns), HOUR)
    judged: dict[str, list[tuple[list[Tail], float]]] = {}  # By model: each metric's parts, with its usual ratio.
    for (model, metric), parts in lately.items():
        if len(hours := history.get((model, metric), [])) >= MIN_HOURS:
            judged.setdefault(model, []).append((parts, _usual(hours)))
    for model, metrics in judged.items():
        labels = {"model": model}
        wide = [(parts, usual) for parts, usual in metrics if all(_is_wide(part, usual) for part in parts)]
        if not moment.incident(labels):
            if wide and not any(_is_missed(objective, moment, time) for objective in objectives):
                yield _trouble(*wide[0], time)
        elif any(_ratio(part) >= CALM * usual for parts, usual in metrics for part in parts):
            yield Lingering(labels)
        else:
            yield Recovery(labels, f"P99 has kept its usual distance for {lasting(PARTS * PART_NS)}.")


def _tails(moment: Moment, time: TimeRange, bucket_ns: int) -> dict[tuple[str, str], list[Tail]]:
    sound = (tail for tail in moment.ask(tails, time, bucket_ns) if tail.requests >= enough_for(0.99) and tail.p90_ms)
    return grouped(sound, lambda tail: (tail.model, tail.metric))


def _ratio(tail: Tail) -> float:
    return tail.p99_ms / tail.p90_ms


def _usual(hours: list[Tail]) -> float:
    return sorted(map(_ratio, hours))[int(USUAL_LEVEL * len(hours))]


def _is_wide(tail: Tail, usual: float) -> bool:
    return _ratio(tail) >= WIDER * usual and tail.p99_ms - tail.p90_ms >= MIN_GAP_MS


def _is_missed(objective: Objective, moment: Moment, time: TimeRange) -> bool:
    """Then it is too late for a warning, and the objective's own alert tells of it."""
    parts = moment.ask(counts, objective, time, PART_NS)
    return any(part.bad > objective.allowed * part.total and part.total >= enough_for(0.99) for part in parts)


def _trouble(parts: list[Tail], usual: float, time: TimeRange) -> Trouble:
    last = parts[-1]
    return Trouble(
        {"model": last.model},
        f"The {last.metric} P99{f' of {last.model}' if last.model else ''} has been pulling away for "
        f"{lasting(time.end_ns - time.start_ns)}: {duration(last.p99_ms)} is {_ratio(last):.1f} times P90 "
        f"({duration(last.p90_ms)}), where up to {usual:.1f} is usual.",
        time,
        "ticket",
        Selection(model=last.model),
        "ttft" if last.metric == "ttft" else "e2e",
    )
