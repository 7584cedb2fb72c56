"""The number for a piece of advice: a short search of the latest traffic for the change that mends one latency."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from laggard.diagnosis.causes import batch_size, prefill_stall, queueing
from laggard.diagnosis.replay.clock import CannotRun
from laggard.diagnosis.replay.fleet import Change, Outcome
from laggard.diagnosis.replay.sample import Sample
from laggard.errors import LaggardError
from laggard.records.answers.blame import Why
from laggard.records.answers.replays import Fix, Replay
from laggard.records.answers.report import TailCause
from laggard.records.latency import percentile_title
from laggard.records.objectives import Objective, narrowed
from laggard.records.selection import Selection
from laggard.reports.replay.asking import as_arguments, to_paste
from laggard.reports.replay.estimates import MIN_MS, Figure
from laggard.reports.replay.goals import Estimator, Goal, Scorer, goals_of
from laggard.reports.replay.predict import Predictor
from laggard.reports.replay.search import Search
from laggard.reports.tail.settling import OF_THE_CACHE
from laggard.runtime.units import duration, round_duration

SAMPLE_LIMITS = (3000, 25_000, 10_000)  # The most requests, steps to replay, and steps to learn costs from.
SEARCH_EFFORT = 600_000  # Steps replayed, over all the settings that are tried.
HELPS = 0.75  # Of today's figure. Less of a gain is not worth a restart.
ENOUGH = 0.1  # Without an objective, the search aims for this share of today's figure.
SLACK = {"ttft": 2, "max_gap": 2, "itl": 2, "e2e": 1.25}  # Times today's P99, for what no objective protects.
TOLD_FROM = 1.1  # The advice mentions another latency that would grow by this factor.
_CAUSES = (queueing.CAUSE.name, batch_size.CAUSE.name, prefill_stall.CAUSE.name, *OF_THE_CACHE)
_LEVELS: tuple[Literal["p50", "p99"], ...] = ("p50", "p99")
_COSTS = {"ttft": "first tokens", "itl": "gaps", "max_gap": "the longest gaps", "e2e": "whole requests"}


class Complaint(NamedTuple):
    """The latency that the advice should improve, and its main cause."""

    cause: str
    target: Objective  # The missed objective. Unless `is_objective`, a stand-in whose limit is the measured P99.
    is_objective: bool = True
    others: tuple[Objective, ...] = ()  # A change must break none of them.


def can_mend(why: Why | TailCause) -> bool:
    """Whether the trouble is one of scheduling, and not of a fault that slowed the engine."""
    return why["cause"] in _CAUSES and (not why["behind"] or why["behind"]["cause"] in _CAUSES)


class _LimitedScorer(Scorer):
    """Replays each setting once, and none after its effort is spent."""

    def __init__(self, predictor: Predictor, goals: Sequence[Goal]) -> None:
        super().__init__(predictor, goals, (np.arange(len(predictor.fleet.traffic)), np.ones(1, int)))
        self._settings_left = SEARCH_EFFORT // max(predictor.fleet.effort, SEARCH_EFFORT / 100)

    def score(self, change: Change) -> tuple[float, Outcome | None]:
        self._settings_left -= 1
        return super().score(change) if self._settings_left >= 0 else (math.inf, None)


def engines_of(selection: Selection) -> Selection:
    """Whichever requests are judged, all the load of their engines is replayed."""
    return Selection(model=selection.model, replica=selection.replica)


def find_fix(read: Callable[[], Sample], selection: Selection, complaint: Complaint) -> Fix | None:
    """None without steps, where the replay declines, and where nothing that it can replay helps."""
    if not (target := narrowed(complaint.target, selection)):
        return None
    complaint = complaint._replace(target=target)
    try:
        sample = read()
        if not (sample.replicas[0].steps and sample.has_known_flags):
            return None
        predictor = Predictor(sample)
        return _Finder(predictor, complaint).fix() if predictor.fleet.replicas[0].costs.from_steps else None
    except LaggardError:
        return None


class _Finder:
    def __init__(self, predictor: Predictor, complaint: Complaint) -> None:
        self._predictor, self._complaint = predictor, complaint
        self._targets, self._others = (
            Scorer(predictor, goals_of(predictor, each)[0]).estimators
            for each in ([complaint.target], complaint.others)
        )

    def fix(self) -> Fix | None:
        target = max(self._targets, key=lambda each: each.measured, default=None)
        if not target or not target.is_sound or not self._shows_the_trouble(target):
            return None
        scorer = _LimitedScorer(self._predictor, self._goals(target))
        flags = Search(self._predictor, scorer, lambda _: None).ranked()[0]
        for change in (flags, *self._beyond_flags()):
            if change != Change() and (found := self._checked(change, target)):
                return found
        return None

    def _shows_the_trouble(self, target: Estimator) -> bool:
        """The sample is of the latest traffic, which may be from after the trouble ended."""
        return bool(target.excess(target.measured * (1 if self._complaint.is_objective else 2)))

    def _goals(self, target: Estimator) -> list[Goal]:
        """With limits on the other latencies, so that the search does not trade them away."""
        goals = [each.goal for each in (*self._targets, *self._others) if each.is_sound]
        if not self._complaint.is_objective:
            goals[0] = target.goal._replace(objective=p99_under(target.goal.objective.metric, ENOUGH * target.measured))
        everyone, asked = self._predictor.counted(lambda _: True), {goal.objective.metric for goal in goals}
        for metric, slack in SLACK.items():
            if metric not in asked and (ms := Figure(metric, 0.99, everyone).of(self._predictor.measured)):
                goals.append(Goal(p99_under(metric, slack * ms), "", everyone))
        return goals

    def _beyond_flags(self) -> Iterator[Change]:
        if self._complaint.cause in OF_THE_CACHE:
            yield Change(cache=2)
        now = self._predictor.basis()["replicas_now"]
        yield from (Change(replicas=count) for count in sorted({math.ceil(1.5 * now), 2 * now}))

    def _checked(self, change: Change, target: Estimator) -> Fix | None:
        """Only if even the slow end of its range is a gain, and it breaks no objective that is met."""
        try:
            outcomes = self._predictor.whole.draws(change)
            value = target.value(outcomes)
            misses = self._complaint.is_objective and bool(target.excess(value))
            if value > HELPS * target.measured and (misses or not self._complaint.is_objective):
                return None
            extremes = self._predictor.extremes(change)
        except CannotRun:
            return None
        replay, objective = self._predictor.describe(change, outcomes, extremes), target.goal.objective
        if (
            objective.metric not in replay["latency_ms"]
            or target.at_worst([*outcomes, *extremes]) >= target.measured
            or any(each.excess(each.value(outcomes)) and not each.excess(each.measured) for each in self._others)
        ):
            return None
        basis = self._predictor.basis()
        after = f"{value:.1f}× the median" if objective.is_ratio else _roughly(value)
        before = f"{target.measured:.1f}×" if objective.is_ratio else duration(target.measured)
        gain = f"{latency_name(objective)} about {after}, from {before}"
        gain += ", which still misses the objective" * misses
        said = [f"{_instruction(change, replay['change'])}: {'; '.join([gain, *_costs(replay, objective.metric)])}."]
        if basis["closed_loop"]:
            said.append("The clients seem to wait for answers, so they would then send more.")
        return {
            "sentence": " ".join(said),
            "set": replay["set"],
            "paste": to_paste(replay["set"]),
            "whatif": as_arguments(change),
            "raises": self._moved(replay, 1),
            "lowers": self._moved(replay, -1),
            "replayed": basis["replayed"],
            "measured_ms": replay["measured_ms"],
            "latency_ms": replay["latency_ms"],
        }

    def _moved(self, replay: Replay, way: int) -> list[str]:
        now, flags = self._predictor.flags_now, self._predictor.scheduler.engine.flags
        moved = {f"--{name}" for name, value in replay["set"].items() if way * (value - now.get(name, 0)) > 0}
        return [setting for setting, own in flags.items() if moved.intersection(own)]


def p99_under(metric: str, ms: float) -> Objective:
    return Objective(f"{metric} p99", metric, 0.99, ms)


def latency_name(objective: Objective) -> str:
    return percentile_title(objective.metric, f"p{100 * objective.level:g}")


def _instruction(change: Change, in_words: str) -> str:
    if change.flags:
        return f"Set {in_words}"
    return f"Run {in_words}" if change.replicas else f"Give it {in_words}"


def _roughly(ms: float) -> str:
    return round_duration(float(f"{ms:.2g}"))


def _costs(replay: Replay, target: str) -> list[str]:
    """The latency that suffers most."""
    before, after = replay["measured_ms"], replay["latency_ms"]
    times = {
        metric: max(after[metric][level] / max(before[metric][level], MIN_MS) for level in _LEVELS)
        for metric in _COSTS
        if metric != target and metric in before and metric in after
    }
    if not times or (most := max(times.values())) < TOLD_FROM:
        return []
    metric = max(times, key=times.__getitem__)
    longer = (
        f"{round(100 * (most - 1), -1):.0f}% longer"
        if most < 1.95
        else f"{round(most, 1 if most < 10 else None):,g} times as long"
    )
    return [f"{_COSTS[metric]} about {longer}"]
