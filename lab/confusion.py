"""Injects every fault, and asks whether Laggard names it."""

import json
import shutil
from collections.abc import Collection
from pathlib import Path

from lab import faults, run
from lab.engine import Engine
from lab.matrix import Matrix
from lab.scenarios import BENCHES, Bench, Scenario
from laggard.diagnosis import diagnose
from laggard.files.recording.read import read_recordings
from laggard.records.summary import TimeRange
from laggard.reports.of_files.summary import summarize
from laggard.reports.report import build_report


def record(out: Path, seed: int, only: Collection[str]) -> None:
    for name, bench in BENCHES.items():
        chosen = {key: scenario for key, scenario in bench.scenarios.items() if not only or {key, name} & set(only)}
        if chosen:
            print(f"Starting vLLM: {name}", flush=True)
            with (
                faults.own_cgroup() as cgroup,
                Engine(out / "engines" / name, small=True, cgroup=cgroup, **bench.options) as engine,
            ):
                _record_bench(engine, bench, chosen, out, seed)


def _record_bench(engine: Engine, bench: Bench, scenarios: dict[str, Scenario], out: Path, seed: int) -> None:
    runs, delays_s = {}, {}

    def perform(name: str, scenario: Scenario) -> None:
        try:
            runs[name] = run.perform(engine, scenario, run.background(seed, bench.rate, scenario.sigma))
        except faults.CannotInject as reason:
            print(f"  {name}: skipped, since {reason}", flush=True)
            return
        delays_s[name] = delay_s = run.save(engine, runs[name], out / name)
        run.add_client_times(out / name, runs[name])
        print(f"  {name}: {len(runs[name].results)} requests, all judged {delay_s:.1f} s later", flush=True)

    for name in (name for name in scenarios if scenarios[name].cold):
        perform(name, scenarios[name])
    run.warm_up(engine)
    control = run.perform(engine, Scenario(), run.background(seed, bench.rate))
    for name in (name for name in scenarios if not scenarios[name].cold):
        perform(name, scenarios[name])
    for name, done in runs.items():
        labels = run.labels(done, control) | {"judged_after_s": delays_s[name]}
        (out / name / "labels.json").write_text(json.dumps(labels))
        if scenarios[name].under_graphs:
            _as_under_graphs(out / name, out / "under_graphs" / f"{name}_no_collectives", labels)


def _as_under_graphs(folder: Path, copy: Path, labels: dict) -> None:
    shutil.copytree(folder, copy)
    run.rewrite(copy, "ranks", lambda line: line | {"collective_ns": None, "collectives": None})
    windows = [window | {"expect": ["gpu_throttling"]} for window in labels["windows"]]
    (copy / "labels.json").write_text(json.dumps(labels | {"windows": windows}))


def report_on(folder: Path, keep: Collection[str] | None = None) -> dict:
    """As `laggard report` gives it; with `keep`, of those requests only."""
    records = read_recordings([folder])
    kept = [request for request in records.requests if keep is None or request.id in keep]
    records.verdicts, records.requests = list(diagnose(records, kept)), kept
    return build_report(summarize(records, TimeRange()))


def judge(out: Path) -> bool:
    files, live = Matrix(), Matrix()
    for folder in sorted(labels.parent for labels in out.rglob("labels.json")):
        files.add(folder)
        # The server does not see a client's pause, nor the wait of a call that meets a blocked front end.
        if folder.parent == out and folder.name not in ("slow_client", "front_end"):
            live.add(folder, live=True)
    print(f"\n{files.render()}")
    if live.marks["right cause"]:
        print(f"\nStored live: right cause {live.figure('right cause'):.1%} of {len(live.marks['right cause'])}")
    for name in ("uniform_lengths", "mixed_lengths"):
        if (out / name).exists():
            report = report_on(out / name)
            ratio = report["latency_ms"]["e2e"]["p99_over_p50"]
            print(f"{name}: P99/P50 {ratio:.1f}, the tail follows {report['tail']['follows']}")
    return not files.missed()
