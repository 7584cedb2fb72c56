"""Records scenarios on real engines, each in SEED/NAME with its labels. To only record: python -m lab.record"""

import argparse
import json
import shutil
import subprocess
import sys
import time
import traceback
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

from lab import faults, isolated, run
from lab.engine import Engine
from lab.faults import Scenario
from lab.load import Call
from lab.scenarios import BENCHES, SECONDS, Bench
from lab.sglang import Sglang

FAILED = "failed.txt"
MAX_STARTS = 3  # Of an engine that a scenario brought down.
# The server does not see a client's pause, the wait of a call that meets a blocked front end, or what was withheld.
NOT_LIVE = ("slow_client", "front_end", "hot_gpu_simulated_no_collectives")


@dataclass(frozen=True)
class Job:
    folder: Path
    scenario: Scenario
    calls: list[Call]


def record(out: Path, seed: int, only: Collection[str] = (), seeds: int = 1) -> None:
    """Seeds from `seed` on share one start of each engine, whose limits come from the first."""
    for name, draw in BENCHES.items():
        bench = draw(Random(f"{name} limits {seed}"))
        jobs = [
            job
            for each in range(seed, seed + seeds)
            for job in _jobs(bench, out, each)
            if (not only or {name, job.folder.name} & set(only)) and not (job.scenario.once and each != seed)
        ]
        if jobs and bench.engine is Sglang and not isolated.is_isolated():
            which = ["--seed", str(seed), "--seeds", str(seeds), "--only", *{job.folder.name for job in jobs}]
            subprocess.run([*isolated.PREFIX, sys.executable, "-m", "lab.record", out, *which], check=True)
            continue
        healthy_runs: dict[Path, run.Run] = {}
        for _ in range(MAX_STARTS):
            if jobs:
                _start_and_record(out / "engines" / f"{name}-{time.strftime('%H%M%S')}", bench, jobs, healthy_runs)
        for job in jobs:
            _failed(job, "Its engine kept going down.")


def _jobs(bench: Bench, out: Path, seed: int) -> list[Job]:
    rng = Random(f"{bench.healthy} {seed}")
    seconds, rate, output = rng.uniform(*SECONDS), rng.uniform(*bench.rates), rng.randint(*bench.output_tokens)
    scenarios = {bench.healthy: Scenario()} | bench.scenarios(rng, seconds)
    return [
        Job(out / str(seed) / name, scenario, run.background(seed, rate, scenario.sigma, seconds, output))
        for name, scenario in sorted(scenarios.items(), key=lambda item: not item[1].cold)
    ]


def _start_and_record(folder: Path, bench: Bench, jobs: list[Job], healthy_runs: dict[Path, run.Run]) -> None:
    """Takes jobs off the list until there are none, or the engine is down."""
    print(f"Starting {bench.engine.title} in {folder}", flush=True)
    began, session = time.monotonic(), None
    try:
        with (
            # Between cgroups nice counts for nothing, so there the collector takes as much of a core as the worker.
            faults.own_cgroup() if bench.own_cgroup else nullcontext() as cgroup,
            bench.engine(folder, small=True, cgroup=cgroup, **bench.options) as engine,
        ):
            print(f"  ready after {time.monotonic() - began:.0f} s", flush=True)
            engine.keep_collector_off_workers()
            session = _Session(engine, bench, healthy_runs)
            while jobs:
                job = jobs.pop(0)
                try:
                    session.record(job)
                except faults.CannotInject as reason:
                    print(f"  {job.folder.name}: skipped, since {reason}", flush=True)
                except Exception:
                    _failed(job, f"{traceback.format_exc()}\n{engine.log[-6000:]}")
                    if not engine.is_healthy():
                        break
    except Exception:
        traceback.print_exc()
        while jobs and not session:  # It would not start the next time either.
            _failed(jobs.pop(0), traceback.format_exc())


def _failed(job: Job, why: str) -> None:
    job.folder.mkdir(parents=True, exist_ok=True)
    (job.folder / FAILED).write_text(why)
    print(f"  {job.folder.name}: FAILED, see {job.folder / FAILED}", flush=True)


@dataclass
class _Session:
    engine: Engine
    bench: Bench
    healthy_runs: dict[Path, run.Run]
    warm: bool = False

    def record(self, job: Job) -> None:
        if job.folder.name == self.bench.healthy:
            self._healthy(job)
            return
        done, delay_s = self._perform(job)
        control = None
        if twin := job.scenario.twin:
            harmless = Scenario(plan=twin, busy_cache=job.scenario.busy_cache)
            control = self._silent(Job(job.folder.with_name(f"{job.folder.name}_twin"), harmless, job.calls))
        elif done.windows:
            control = self._healthy(job)
        labels = _write_labels(job.folder, done, control, delay_s)
        if job.scenario.under_graphs:
            _as_under_graphs(job.folder, labels)

    def _healthy(self, beside: Job) -> run.Run:
        folder = beside.folder.with_name(self.bench.healthy)
        if folder not in self.healthy_runs:
            self.healthy_runs[folder] = self._silent(replace(beside, folder=folder, scenario=Scenario()))
        return self.healthy_runs[folder]

    def _silent(self, job: Job) -> run.Run:
        done, delay_s = self._perform(job)
        _write_labels(job.folder, done, None, delay_s)
        return done

    def _perform(self, job: Job) -> tuple[run.Run, float]:
        shutil.rmtree(job.folder, ignore_errors=True)
        if not self.warm and not job.scenario.cold:
            self.warm = True
            run.warm_up(self.engine)
        began = time.monotonic()
        done = run.perform(self.engine, job.scenario, job.calls, self.bench.holder)
        run.check(done.results)
        delay_s = run.save(self.engine, done, job.folder)
        run.add_client_times(job.folder, done)
        done.windows += job.scenario.label(done.planned)
        name, took_s = f"{job.folder.parent.name}/{job.folder.name}", time.monotonic() - began
        print(f"  {name}: {len(done.results)} requests in {took_s:.0f} s, judged {delay_s:.1f} s later", flush=True)
        return done, delay_s


def _write_labels(folder: Path, done: run.Run, control: run.Run | None, delay_s: float) -> dict:
    labels = run.labels(done, control) | {"judged_after_s": delay_s}
    (folder / "labels.json").write_text(json.dumps(labels))
    return labels


def _as_under_graphs(folder: Path, labels: dict) -> None:
    copy = shutil.copytree(folder, folder.with_name(f"{folder.name}_no_collectives"), dirs_exist_ok=True)
    run.rewrite(copy, "ranks", lambda line: line | {"collective_ns": None, "collectives": None})
    windows = [window | {"expect": ["gpu_throttling"]} for window in labels["windows"]]
    (copy / "labels.json").write_text(json.dumps(labels | {"windows": windows}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m lab.record", description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--seeds", type=int, default=1, help="how many, on one start of each engine")
    parser.add_argument("--only", nargs="+", default=(), metavar="NAME", help="these scenarios or engines")
    args = parser.parse_args()
    record(args.out.absolute(), args.seed, args.only, args.seeds)
