"""What a page needs to tune on: latency against load, and against the value of each flag."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from laggard.diagnosis.replay.fleet import Change
from laggard.diagnosis.replay.sample import Sample
from laggard.records.answers.replays import FlagTrade, LoadChart, LoadCurve, Trades
from laggard.records.groups import grouped
from laggard.records.objectives import Objective
from laggard.reports.replay.advising import latency_name, p99_under
from laggard.reports.replay.estimates import within_reach
from laggard.reports.replay.goals import Estimator, Scorer, goals_of
from laggard.reports.replay.predict import Predictor
from laggard.reports.replay.room import room_sentence
from laggard.reports.replay.tune import tune

LOADS = (0.5, 0.75, 1.0, 1.25, 1.5, 2.0, 3.0)
MAX_CHARTS, MAX_VALUES = 4, 6
NEAR = 8  # Times a flag's value, either way.
SHOWN = ("ttft", "itl", "max_gap", "e2e")


def trades(sample: Sample, objectives: Sequence[Objective]) -> Trades:
    """Each setting is replayed once. Without an objective, the first two latencies are drawn against load."""
    predictor = Predictor(sample, most_draws=1)
    goals, left_out = goals_of(predictor, objectives)
    tuning = tune(predictor, objectives) if goals else None
    usual = _sound(predictor, [p99_under(metric, math.inf) for metric in SHOWN])
    changes = [Change()]
    if tuning and tuning["set"]:
        changes.append(Change({f"--{name}": str(value).lower() for name, value in tuning["set"].items()}))
    today = predictor.describe(changes[0], predictor.whole.unchanged, [])
    return {
        **predictor.basis(),
        "requests_per_s": round(1000 * len(sample.traffic) / max(float(sample.traffic.start.max()), 1), 3),
        "tuning": tuning,
        "change": predictor.in_words(changes[1]) if changes[1:] else None,
        "room": room_sentence(tuning) if tuning else "",
        "notes": tuning["notes"] if tuning else [*left_out, *filter(None, [today["declined"]])],
        "by_load": _by_load(predictor, _sound(predictor, objectives) or usual[:2], changes),
        "by_flag": list(_by_flag(predictor, usual)) if usual and sample.has_known_flags else [],
    }


def _sound(predictor: Predictor, objectives: Sequence[Objective]) -> list[Estimator]:
    """Of each objective, the group that is worst off. Empty if the replay declines even today's traffic."""
    if not within_reach(predictor.whole.unchanged[0]):
        return []
    every = [each for each in Scorer(predictor, goals_of(predictor, objectives)[0]).estimators if each.is_sound]
    by_objective = grouped(every, lambda each: each.goal.objective.text)
    return [max(own, key=lambda each: each.measured) for own in by_objective.values()][:MAX_CHARTS]


def _by_load(predictor: Predictor, estimators: list[Estimator], changes: list[Change]) -> list[LoadChart]:
    runs = [
        {load: own for load in LOADS if (own := predictor.whole.usable_draws(replace(change, load=load)))}
        for change in changes
    ]
    charts: list[LoadChart] = []
    for each in estimators:
        objective, group, _ = each.goal
        curves: list[LoadCurve] = [
            {
                "is_tuned": bool(change.flags),
                "loads": list(own),
                "values": [round(each.value(it), 3) for it in own.values()],
            }
            for change, own in zip(changes, runs, strict=True)
        ]
        has_limit = math.isfinite(objective.limit)
        charts.append(
            {
                "title": " · ".join(filter(None, [objective.text, group])) if has_limit else latency_name(objective),
                "unit": "ratio" if objective.is_ratio else "ms",
                "limit": objective.limit if has_limit else None,
                "measured": round(each.measured, 3),
                "curves": curves,
            }
        )
    return charts


def _by_flag(predictor: Predictor, estimators: list[Estimator]) -> Iterator[FlagTrade]:
    for name, flag in predictor.scheduler.flags.items():
        now = int(predictor.flags_now.get(name[2:], 0))
        runs = {}
        for value in _values(predictor, name, now) if flag.tried else ():
            text = str(bool(value)).lower() if flag.kind is bool else str(value)
            if outcomes := predictor.whole.usable_draws(Change() if value == now else Change({name: text})):
                runs[text] = value, outcomes
        if len(runs) > 1:
            yield {
                "flag": name,
                "values": list(runs),
                "now": next(text for text, (value, _) in runs.items() if value == now),
                "p99_ms": {
                    each.goal.objective.metric: [round(each.value(outcomes), 3) for _, outcomes in runs.values()]
                    for each in estimators
                },
            }


def _values(predictor: Predictor, name: str, now: int) -> list[int]:
    """Around the value in force, or around what steps hold where that is out of reach."""
    tried, flags = predictor.scheduler.flags[name].tried, predictor.scheduler.engine.flags
    today = predictor.whole.unchanged[0]
    if name in flags["slots"] or name in (*flags["token_budget"], *flags["prefill_chunk"]):
        used = today.most_running if name in flags["slots"] else today.most_tokens
        middle = max(1, min(now or used, used))
        highest = NEAR * middle if 0 < now <= used + 1 else middle
        near = [value for value in tried if middle / 2 / NEAR <= value <= highest]
        tried = tuple(near[:: -(-len(near) // MAX_VALUES) or 1])
        return sorted({*tried, now}, key=lambda value: value or math.inf)
    return sorted({*tried, now})
