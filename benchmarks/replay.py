"""How much faster a replay runs than its traffic, and how long `tune` and the number in a piece of advice take."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from benchmarks.figures import against, spread
from laggard.diagnosis.replay.clock import Draw
from laggard.diagnosis.replay.fleet import Change, replay
from laggard.diagnosis.replay.sample import Sample, SampleBuilder
from laggard.records.rows import Records, Request
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.reports.replay.advising import SAMPLE_LIMITS, Complaint, find_fix
from laggard.reports.replay.predict import Predictor
from laggard.reports.replay.trades import trades
from laggard.reports.replay.tune import tune
from laggard.runtime.config.objectives import parse_objective
from tests.support.engine_model import Engine, Job

RATE, LAP_S, LAPS, ROUNDS = 20, 200, 18, 3
TIMES_FASTER, TUNE_S = 200, 60
OBJECTIVES = [parse_objective("ttft p99 < 500ms"), parse_objective("itl p99 < 80ms")]


def an_hour() -> list[Records]:
    """Laps of an engine with too few slots and a long prompt every 5 s. Only the first has its steps."""
    long = [Job(f"long{n}", 5000 * n, 4000, 100) for n in range(LAP_S // 5)]
    lap = Engine(seconds=LAP_S, rate=RATE, slots=25, output=(20, 180), jobs=long).run()
    return [lap, *(Records(requests=[_later(each, n * LAP_S) for each in lap.requests]) for n in range(1, LAPS))]


def _later(request: Request, seconds: int) -> Request:
    times = {name: getattr(request, name) or 0 for name in request.__slots__ if name.endswith("_ns")}
    return replace(
        request, **{name: t_ns + seconds * 10**9 for name, t_ns in times.items() if t_ns >= request.start_ns}
    )


def sampled(laps: list[Records], *limits: int) -> Sample:
    builder = SampleBuilder(TimeRange().end_ns, *limits)
    builder.describe(laps[0].processes)
    for lap in laps:
        builder.add(lap)
    return builder.sample()


def cpu_s(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def main() -> None:
    laps = an_hour()
    fleet = Predictor(sampled(laps)).fleet
    seconds = float(fleet.traffic.end.max()) / 1000
    print(f"{len(fleet.traffic):,} requests in {seconds:,.0f} s. All times are CPU time.")
    speeds = [seconds / cpu_s(partial(replay, fleet, Change(), Draw(seed))) for seed in range(ROUNDS)]
    is_quick = min(speeds) >= TIMES_FASTER
    print(f"A replay: {spread(speeds, ',.0f')} times the traffic, {against(is_quick, f'{TIMES_FASTER} times')}")
    began = time.process_time()
    found = tune(Predictor(sampled(laps)), OBJECTIVES)
    tune_s = time.process_time() - began
    is_soon = tune_s < TUNE_S and bool(found["set"])
    print(f"tune, from rows in memory: {tune_s:.1f} s for {found['paste']}, {against(is_soon, f'{TUNE_S} s')}")
    latest = sampled(laps, *SAMPLE_LIMITS)
    began = time.process_time()
    fix = find_fix(lambda: latest, Selection(), Complaint("queueing", OBJECTIVES[0], others=(OBJECTIVES[1],)))
    print(f"The number in advice: {time.process_time() - began:.1f} s for {fix and fix['paste']}")
    print(f"The page to tune on: {cpu_s(partial(trades, latest, OBJECTIVES)):.1f} s")


if __name__ == "__main__":
    main()
