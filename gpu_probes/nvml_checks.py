"""Checks of the probes: do they agree with nvidia-smi, and what do they cost?"""

import contextlib
import dataclasses
import json
import shutil
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import smi
from results import Verdict

from laggard.agent.gpu_probes import GpuMonitor
from laggard.records.rows import GpuSample

# How far nvidia-smi may lie outside the range of the samples taken around it. Counters and limits get only rounding.
TOLERANCES = {
    "sm_clock_mhz": 60,
    "temperature_c": 2,
    "memory_temperature_c": 3,
    "power_w": 15,
    "power_limit_w": 0.01,
    "utilization_percent": 10,
    "memory_utilization_percent": 10,
    "memory_used_bytes": 64 * smi.MIB,
    "memory_total_bytes": smi.MIB,
} | {field: 1000 for field in smi.NUMBERS if field.endswith("_ns_total")}
SETTLE_S = 0.25


@contextlib.contextmanager
def running_monitor(timeout_s: float) -> Iterator[GpuMonitor]:
    monitor = GpuMonitor(host="", clock=time.time_ns)
    monitor.start()
    try:
        monitor.wait_until_read(timeout_s)
        yield monitor
    finally:
        monitor.stop()


def against_smi(timeout_s: float, save: Path | None) -> Verdict:
    if not shutil.which("nvidia-smi"):
        return False, "nvidia-smi is not on PATH; it comes with the driver"
    with running_monitor(timeout_s) as monitor:
        done = subprocess.run(["nvidia-smi", "-q", "-x"], capture_output=True, text=True, timeout=timeout_s)
        time.sleep(SETTLE_S)
        samples, _ = monitor.drain()
    if save:
        save.joinpath("nvidia-smi.xml").write_text(done.stdout)
        save.joinpath("samples.jsonl").write_text("".join(json.dumps(dataclasses.asdict(s)) + "\n" for s in samples))
    if done.returncode:
        return False, f"nvidia-smi exited {done.returncode}: {' '.join((done.stderr or done.stdout).split())[:200]}"
    theirs = smi.parse(done.stdout)
    if problems := differences(samples, theirs):
        return False, "".join(f"\n      {problem}" for problem in problems)
    return True, f"{sum(map(len, theirs.values()))} values of {len(theirs)} GPU(s) agree"


def differences(samples: list[GpuSample], theirs: dict[str, dict]) -> list[str]:
    problems = [f"{uuid}: nvidia-smi does not list it" for uuid in sorted({s.uuid for s in samples} - theirs.keys())]
    for uuid, values in theirs.items():
        ours = [sample for sample in samples if sample.uuid == uuid]
        if not ours:
            problems.append(f"{uuid}: the probes gave no reading")
            continue
        for field, value in values.items():
            if seen := _disagreement(field, value, ours):
                shown = value if field == "pids" else f"{value:.12g}"
                problems.append(f"GPU {ours[0].index} {field}: nvidia-smi has {shown}, the probes {seen}")
    return problems


def _disagreement(field: str, value, samples: list[GpuSample]) -> str:
    """What the probes saw, if it does not fit nvidia-smi's value."""
    if field == "pids":  # In a container nvidia-smi hides processes that NVML lists.
        pids = {pid for sample in samples for pid in sample.pids}
        return "" if pids >= set(value) else str(sorted(pids))
    seen = [len(sample.mig_uuids) if field == "mig_count" else getattr(sample, field) for sample in samples]
    seen = [each for each in seen if each is not None]
    if not seen:
        return "nothing"
    if field == "throttle_mask":
        masks = {mask & sum(smi.REASON_BITS.values()) for mask in seen}
        return "" if value in masks else str(sorted(masks))
    tolerance = TOLERANCES.get(field, 0)
    return "" if min(seen) - tolerance <= value <= max(seen) + tolerance else f"{min(seen)} to {max(seen)}"


def probe_cost(seconds: float, max_cpu_percent: float, min_hz: float, timeout_s: float) -> Verdict:
    with running_monitor(timeout_s) as monitor:
        uuids = {sample.uuid for sample in monitor.drain()[0]}
        began_s, cpu_s = time.monotonic(), time.process_time()
        samples = []
        for _ in range(max(1, round(seconds))):
            time.sleep(seconds / max(1, round(seconds)))
            samples += monitor.drain()[0]
        elapsed_s = time.monotonic() - began_s
        percent = 100 * (time.process_time() - cpu_s) / elapsed_s
    slowest_hz = min((sum(sample.uuid == uuid for sample in samples) for uuid in uuids), default=0) / elapsed_s
    return percent <= max_cpu_percent and slowest_hz >= min_hz, (
        f"{percent:.1f}% of a core (limit {max_cpu_percent:g}%), slowest GPU at {slowest_hz:.1f} Hz (least {min_hz:g})"
    )
