"""A sample, learned and checked against itself, which then answers for any change."""

import statistics
from collections.abc import Callable, Sequence

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.diagnosis.replay.baseline import learn, scheduler_of
from laggard.diagnosis.replay.fleet import Change, Outcome, replay
from laggard.diagnosis.replay.sample import Sample
from laggard.diagnosis.replay.traffic import Kind
from laggard.errors import LaggardError
from laggard.records.answers.replays import Basis, Measured, Predicted, PredictedThroughput, Replay, Throughput
from laggard.records.latency import MAIN_LATENCIES, TITLES
from laggard.records.selection import stored_as
from laggard.records.summary import LEVELS
from laggard.reports.replay import caveats
from laggard.reports.replay.asking import in_words, parse_flags, typed
from laggard.reports.replay.estimates import FAST, MAX_DRAWS, SLOW, Anchor, Figure, Replayer, central, within_reach

SHOWN = ("p50", "p90", "p99")
QUIET_TEST = "A minute of steady load, recorded with steps on a replica that has no other fault, would settle it."


class Predictor:
    def __init__(self, sample: Sample, recorded_with: Sequence[str] = (), most_draws: int = MAX_DRAWS) -> None:
        """`recorded_with` has FLAG=VALUE for what the rows do not say."""
        self.sample, self.scheduler = sample, scheduler_of(sample)
        self._told = parse_flags(recorded_with, self.scheduler, "--recorded-with")
        self.fleet = learn(sample, self._told)
        self.whole, self.measured = Replayer(self.fleet, most_draws), sample.traffic.measured(sample.gaps)
        self.flags_now = typed(self.fleet.replicas[0].flags, self.scheduler)
        self._anchors: dict[tuple[str, str, str | None], tuple[Figure, Anchor | None]] = {}

    def counted(self, wanted: Callable[[Kind], bool]) -> Array:
        """The weights of the completed requests of these kinds."""
        traffic = self.sample.traffic
        return np.asarray(np.array(list(map(wanted, self.sample.kinds)))[traffic.kind] * traffic.completed)

    def basis(self) -> Basis:
        traffic, errors = self.sample.traffic, {}
        for metric in MAIN_LATENCIES:
            _, anchor = self._anchored(metric, "p99", None)
            if anchor and anchor.measured:
                errors[metric] = round(anchor.replayed / anchor.measured - 1, 4)
        closed_loop = caveats.is_closed_loop(traffic)
        notes = caveats.of_the_recording(self.sample, self.fleet, set(self._told))
        return {
            "replayed": int(traffic.completed.sum()),
            "engine": self.scheduler.engine.title,
            "flags_now": self.flags_now,
            "replicas_now": self.fleet.size,
            "from_steps": self.fleet.replicas[0].costs.from_steps,
            "closed_loop": closed_loop,
            "replay_error": errors,
            "replay_notes": [*[caveats.CLOSED_LOOP] * closed_loop, *self.sample.notes, *notes],
        }

    def in_words(self, change: Change) -> str:
        return in_words(change, self.scheduler, self.flags_now, self.fleet.size)

    def predict(self, change: Change, may_decline: bool = True) -> Replay:
        self._check(change)
        return self.describe(change, self.whole.draws(change), self.extremes(change), may_decline)

    def extremes(self, change: Change) -> list[Outcome]:
        return [replay(self.fleet, change, draw) for draw in (FAST, SLOW)]

    def describe(
        self, change: Change, outcomes: list[Outcome], extremes: list[Outcome], may_decline: bool = True
    ) -> Replay:
        measured: dict[str, Measured] = {}
        predicted: dict[str, Predicted] = {}
        unsound, unchecked = [], []
        for metric in MAIN_LATENCIES:
            shown = (self._anchored(metric, level, change.tenant_rate and change.tenant_rate[0]) for level in SHOWN)
            if not (figures := [(figure, anchor) for figure, anchor in shown if anchor]):
                continue
            p50, p90, p99 = (anchor.measured for _, anchor in figures)
            if p50 and p90 and p99:
                measured[metric] = {"p50": round(p50, 3), "p90": round(p90, 3), "p99": round(p99, 3)}
            else:
                unchecked.append(metric)
            if figures[-1][1].is_sound or not may_decline:
                predicted[metric] = _predicted(figures, outcomes, extremes)
            else:
                unsound.append(metric)
        notes = caveats.of_a_change(change, self.fleet, outcomes[0], self.whole.unchanged[0])
        declined = f"Unchanged, the replay is too far off for {_titles(unsound)}. {QUIET_TEST}" if unsound else None
        if may_decline and not within_reach(outcomes[0]):
            predicted, notes, declined = {}, [], f"{caveats.unseen(outcomes[0])}. {caveats.load_test(outcomes[0])}"
        elif unsound:  # Then what was not measured cannot be trusted either.
            predicted = {metric: each for metric, each in predicted.items() if metric not in unchecked}
        elif unchecked:
            notes.append(f"The rows have no measurement of {_titles(unchecked)} to check the replay against.")
        traffic = self.sample.traffic
        long_prompts, rate = change.long_prompts, change.tenant_rate
        return {
            "set": typed(change.flags, self.scheduler),
            "load": float(change.load),
            "replicas": change.replicas or self.fleet.size,
            "cache": float(change.cache),
            "long_prompts": long_prompts and {"tokens": long_prompts[0], "replicas": long_prompts[1]},
            "prefill_replicas": change.prefill_replicas,
            "tenant_rate": rate and {"tenant": rate[0], "requests_per_s": rate[1]},
            "change": self.in_words(change),
            "measured_ms": measured,
            "latency_ms": predicted,
            "measured_throughput": self._throughput(float(traffic.end.max()) / 1000),
            "throughput": self._predicted_throughput(outcomes, extremes) if "e2e" in predicted else None,
            "declined": declined,
            "notes": notes,
        }

    def _check(self, change: Change) -> None:
        if change.tenant_rate:
            names = stored_as("tenant", change.tenant_rate[0])
            if not self.counted(lambda kind: kind.tenant in names).any():
                known = ", ".join(
                    repr(name[:40]) for name in sorted({each.tenant for each in self.sample.kinds} - {""})[:5]
                )
                raise LaggardError(f"no request is of tenant {names[-1][:40]!r}; there are {known or 'no tenants'}")
            if not self.counted(lambda kind: kind.tenant not in names).any():
                raise LaggardError("all requests are of that tenant, so holding it back helps nobody; try --load")

    def _anchored(self, metric: str, level: str, without: str | None) -> tuple[Figure, Anchor | None]:
        """Of all the completed requests, or those without one tenant's."""
        if (key := (metric, level, without)) not in self._anchors:
            names = stored_as("tenant", without) if without else []
            figure = Figure(metric, LEVELS[level], self.counted(lambda kind: kind.tenant not in names))
            self._anchors[key] = figure, self.whole.anchor(figure, figure.of(self.measured))
        return self._anchors[key]

    def _throughput(self, seconds: float) -> Throughput:
        traffic, seconds = self.sample.traffic, max(seconds, 1e-3)
        requests, tokens = int(traffic.completed.sum()), int(traffic.output.sum())
        return {"requests_per_s": round(requests / seconds, 3), "output_tokens_per_s": round(tokens / seconds, 3)}

    def _predicted_throughput(self, outcomes: list[Outcome], extremes: list[Outcome]) -> PredictedThroughput:
        rates = [self._throughput(each.seconds)["output_tokens_per_s"] for each in (*outcomes, *extremes)]
        usual = self._throughput(statistics.median(each.seconds for each in outcomes))
        return {**usual, "output_tokens_per_s_range": [min(rates), max(rates)]}


def _predicted(figures: list[tuple[Figure, Anchor]], outcomes: list[Outcome], extremes: list[Outcome]) -> Predicted:
    """Each percentile has its own correction, so they may have to be put back in order."""
    p50, p90, p99 = (round(central(*each, outcomes), 3) for each in figures)
    figure, anchor = figures[-1]
    spread = figure.of_all([*outcomes, *extremes])
    ends = [round(anchor.widened(min(spread), -1), 3), round(anchor.widened(max(spread), 1), 3)]
    return {"p50": min(p50, p90, p99), "p90": min(p90, p99), "p99": p99, "p99_range": ends}


def _titles(metrics: list[str]) -> str:
    return ", ".join(TITLES[metric][0].lower() + TITLES[metric][1:] for metric in metrics)
