"""The flags that meet the objectives, what they make worse, and what else would meet them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from laggard.diagnosis.replay.clock import CannotRun
from laggard.diagnosis.replay.fleet import Change, Outcome
from laggard.errors import LaggardError
from laggard.records.answers.replays import GoalResult, Remedy, Replay, Tuning, Worsening
from laggard.records.objectives import Objective
from laggard.reports.replay import caveats
from laggard.reports.replay.asking import MAX_REPLICAS, as_arguments, to_paste
from laggard.reports.replay.estimates import MIN_MS, within_reach
from laggard.reports.replay.goals import SEARCHED, Estimator, Scorer, excerpt_for, goals_of
from laggard.reports.replay.predict import QUIET_TEST, Predictor
from laggard.reports.replay.search import MAX_LOAD, MIN_LOAD, Progress, Search, fewest, most_load

CONFIRMED = 3  # So many of an excerpt's answers are tried on the whole traffic.
WORSE_BY = 0.05
MORE_REPLICAS = 8  # Times today's.
LOAD_STEP = 0.95
LONG_PROMPT, LONGER_THAN_USUAL = 1024, 4  # Tokens, and times the median. Others gain nothing from their own replicas.


def tune(
    predictor: Predictor, objectives: Sequence[Objective], progress: Progress = lambda _: None, searched: int = SEARCHED
) -> Tuning:
    """If a replay takes over `searched` steps, it searches an excerpt, and checks the answers on all the traffic."""
    goals, notes = goals_of(predictor, objectives)
    if not goals:
        raise LaggardError(f"there is no objective to tune for. {' '.join(notes)}".strip())
    progress("replaying the traffic unchanged")
    whole, excerpt = Scorer(predictor, goals), excerpt_for(predictor, goals, searched)
    tuner = _Tuner(predictor, whole, Scorer(predictor, goals, excerpt) if excerpt else whole, progress)
    met_today = not any(each.excess(each.measured) for each in whole.estimators)
    unsound = [each.goal.objective.text for each in whole.estimators if not each.is_sound]
    change, outcomes = (Change(), predictor.whole.unchanged) if met_today or unsound else tuner.best_flags()
    extremes = predictor.extremes(change)
    found = predictor.describe(change, outcomes, extremes)
    met = met_today or (not unsound and whole.meets(outcomes))
    max_load, replicas = (None, None) if unsound else (tuner.max_load(change, met), tuner.replicas(change, met))
    if max_load == MAX_LOAD:
        notes.append(f"No load over {MAX_LOAD} times today's was tried.")
    if not (max_load and replicas) and (unseen := tuner.out_of_reach):
        notes.append(f"Not every change could be judged. {caveats.unseen(unseen, 'One')}. {caveats.load_test(unseen)}")
    declined = f"Unchanged, the replay is too far off for `{'`, `'.join(unsound)}`. {QUIET_TEST}" if unsound else None
    return {
        "met": met,
        "set": found["set"],
        "paste": to_paste(found["set"]),
        "objectives": [_result(each, outcomes, extremes, bool(unsound)) for each in whole.estimators],
        "measured_ms": found["measured_ms"],
        "latency_ms": found["latency_ms"],
        "worse": list(_worse(found)),
        "max_load": max_load,
        "replicas": replicas,
        "would_meet": [] if met or unsound else list(tuner.remedies(change, max_load, replicas)),
        "declined": declined,
        "notes": notes + found["notes"],
        **predictor.basis(),
    }


def _result(estimator: Estimator, outcomes: list[Outcome], extremes: list[Outcome], declined: bool) -> GoalResult:
    objective, value = estimator.goal.objective, estimator.measured if declined else estimator.value(outcomes)
    return {
        "objective": objective.text,
        "group": estimator.goal.group,
        "unit": "ratio" if objective.is_ratio else "ms",
        "limit": objective.limit,
        "measured": round(estimator.measured, 3),
        "predicted": None if declined else round(value, 3),
        "met": not estimator.excess(value),
        "sure": not declined and not estimator.excess(estimator.at_worst([*outcomes, *extremes])),
    }


def _worse(found: Replay) -> Iterator[Worsening]:
    """For each metric, the percentile that rises most."""
    for metric, after in found["latency_ms"].items():
        if before := found["measured_ms"].get(metric):
            pairs = {"p99": (before["p99"], after["p99"]), "p50": (before["p50"], after["p50"])}
            level = max(pairs, key=lambda name: pairs[name][1] / max(pairs[name][0], MIN_MS))
            if pairs[level][1] > (1 + WORSE_BY) * pairs[level][0]:
                yield {"metric": metric, "percentile": level, "before_ms": pairs[level][0], "after_ms": pairs[level][1]}


class _Tuner:
    def __init__(self, predictor: Predictor, whole: Scorer, quick: Scorer, progress: Progress) -> None:
        self._predictor, self._whole, self._quick, self._progress = predictor, whole, quick, progress
        self._replicas_now = predictor.fleet.size
        self.out_of_reach: Outcome | None = None  # The last that was not judged, for its batches were never seen.

    def best_flags(self) -> tuple[Change, list[Outcome]]:
        if not self._predictor.sample.has_known_flags:
            return Change(), self._whole.replayer.unchanged
        tried: list[tuple[Change, list[Outcome]]] = []
        for change in Search(self._predictor, self._quick, self._progress).ranked()[:CONFIRMED]:
            if tried and not self._fits(change, self._quick):
                break
            self._progress(f"checking {self._predictor.in_words(change)} on all the traffic")
            tried.append((change, self._whole.replayer.draws(change)))
            if self._whole.meets(tried[-1][1]):
                return tried[-1]
        return tried[0]

    def max_load(self, change: Change, met: bool) -> float | None:
        load = most_load(lambda load: self._fits(replace(change, load=load), self._quick), met)
        step = LOAD_STEP
        while load and load != 1 and self._quick is not self._whole:  # An excerpt misses backlogs that build slowly.
            if self._fits(replace(change, load=load), self._whole):
                break
            load, step = max(load * step, 1) if met else load * step * (load > MIN_LOAD), step**1.5
        return math.floor(load * 100) / 100 if load else None

    def replicas(self, change: Change, met: bool) -> int | None:
        now = self._replicas_now

        def fits(count: int, scorer: Scorer = self._quick) -> bool:
            return met if count == now else self._fits(replace(change, replicas=count), scorer)

        most = now if met else min(MORE_REPLICAS * now, max(MAX_REPLICAS, now))
        count = fewest(fits, 1 if met else now, most)
        if count and self._quick is not self._whole:
            confirmed = (each for each in range(count, most + 1)[:CONFIRMED] if fits(each, self._whole))
            return next(confirmed, now if met else None)
        return count

    def remedies(self, closest: Change, max_load: float | None, replicas: int | None) -> Iterator[Remedy]:
        """The flags that come closest may be wrong for a remedy, so each is also tried with fewer of them."""
        found = [replace(closest, replicas=replicas)] if replicas else []
        flags = list(closest.flags.items())
        with_fewest_first = [dict(some) for count in range(len(flags) + 1) for some in combinations(flags, count)]
        for alike in self._beyond_flags(more_replicas=not replicas):
            enough = (some for some in with_fewest_first if self._fits(replace(alike[-1], flags=some), self._quick))
            if (some := next(enough, None)) is not None:
                least = next(it for each in alike if self._fits(it := replace(each, flags=some), self._quick))
                found += [least] if self._quick is self._whole or self._fits(least, self._whole) else []
        for change in [*found, *([replace(closest, load=max_load)] if max_load else [])]:
            yield {"change": self._predictor.in_words(change), "whatif": as_arguments(change)}

    def _beyond_flags(self, more_replicas: bool) -> Iterator[list[Change]]:
        """Each kind of remedy that could help this traffic, from its least to its most."""
        traffic, now = self._predictor.fleet.traffic, self._replicas_now
        if more_replicas:
            yield [Change(replicas=min(times * now, MAX_REPLICAS)) for times in (2, 3, 4, MORE_REPLICAS)]
        yield [Change(cache=times) for times in (1.5, 2, 4)]
        read, counts = traffic.prompt - traffic.cached, sorted({math.ceil(now / 4), now})
        long = max(LONG_PROMPT, 2 ** math.ceil(math.log2(LONGER_THAN_USUAL * np.median(read))))
        if read.max() >= long:
            yield [Change(long_prompts=(long, count)) for count in counts]
        yield [Change(prefill_replicas=count) for count in counts]

    def _fits(self, change: Change, scorer: Scorer) -> bool:
        self._progress(f"replaying {self._predictor.in_words(change)}")
        try:
            outcomes = scorer.replayer.draws(change)
        except CannotRun:
            return False
        if not within_reach(outcomes[0]):
            self.out_of_reach = outcomes[0]
        keeps_up = outcomes[0].backlog <= max(caveats.OVERLOADED, scorer.replayer.unchanged[0].backlog)
        return keeps_up and scorer.meets(outcomes)
