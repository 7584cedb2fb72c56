"""gpu_probes/check.py as an operator runs it, on the stand-in, a fake nvidia-smi and a fake torch."""

import importlib.util
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from laggard.diagnosis import diagnose
from laggard.files.recording.read import read_recordings
from tests.nvml.standin import MIB, Mig, StandIn

SCRIPTS = Path(__file__).parents[3] / "gpu_probes"
FAKES = Path(__file__).with_name("fakes")
CUDA_CHECKS = [
    "Event timing against a synchronised timing",
    "Cost of event timing",
    "Probes beside GPU work",
    "A step during graph capture",
    "Timing inside a graph",
]
NEED_TORCH = ["A graph miss", "A neighbour process", "The recording", *CUDA_CHECKS, "Token time"]
QUICK = ("--rounds=5", "--turn-seconds=0.01")
GPU_XML = """<gpu><uuid>{uuid}</uuid>
<clocks><sm_clock>1410 MHz</sm_clock><mem_clock>1593 MHz</mem_clock></clocks>
<temperature><gpu_temp>55 C</gpu_temp><memory_temp>N/A</memory_temp></temperature>
<gpu_power_readings><instant_power_draw>290.11 W</instant_power_draw></gpu_power_readings>
<fb_memory_usage><total>81920 MiB</total><used>73728 MiB</used></fb_memory_usage>
<clocks_event_reasons><clocks_event_reason_gpu_idle>Active</clocks_event_reason_gpu_idle></clocks_event_reasons>
<clocks_event_reasons_counters>
<clocks_event_reasons_counters_hw_therm_slowdown>12 us</clocks_event_reasons_counters_hw_therm_slowdown>
</clocks_event_reasons_counters>
<processes><process_info><pid>7</pid><type>C</type></process_info>
<process_info><pid>8</pid><type>G</type></process_info></processes></gpu>"""


@pytest.fixture
def check(gpus, tmp_path_factory):
    only_nvml = tmp_path_factory.mktemp("packages")
    (only_nvml / "pynvml.py").symlink_to(importlib.util.find_spec("pynvml").origin)
    for index in (0, 1):
        gpus.set(index, pids=[7], throttle_mask=0x1, hw_thermal_ns_total=12_345)
    xml = f"<nvidia_smi_log>{''.join(GPU_XML.format(uuid=uuid) for uuid in gpus.uuids)}</nvidia_smi_log>"

    def run(*args, **env):
        fakes = {"PATH": str(FAKES), "PYTHONPATH": str(FAKES), "FAKE_SMI_XML": xml}
        command = [
            sys.executable,
            "-S",  # Nothing is installed but what PYTHONPATH holds.
            SCRIPTS / "check.py",
            "--seconds=0.4",
            "--max-cpu-percent=1000",
            "--min-hz=0.01",
            *QUICK,
            *args,
        ]
        env = os.environ | gpus.env | fakes | env
        env["PYTHONPATH"] += f"{os.pathsep}{only_nvml}"
        return subprocess.run(command, env=env, capture_output=True, text=True)

    return run


def named(word, done):
    return [line[6:].partition(":")[0] for line in done.stdout.splitlines() if line.startswith(word)]


def test_a_sound_machine_passes_and_its_readings_are_kept(check, gpus, tmp_path):
    done = check("--save", tmp_path / "kept")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "12 passed, 0 failed, 0 skipped"), done
    kept = {path.name: path.read_text() for path in (tmp_path / "kept").glob("*.*")}
    assert gpus.uuids[1] in kept["nvidia-smi.xml"] and gpus.uuids[1] in kept["samples.jsonl"]
    assert kept["results.txt"].count("PASS") == 12
    calls = [call for call in json.loads(kept["nvml.json"]) if call["gpu"] == 1]
    assert next(call["value"] for call in calls if call["call"].endswith("PowerUsage")) == 280_000
    read = next(call["value"] for call in calls if call["call"].endswith("FieldValues"))
    assert {field["fieldId"]: field["value"] for field in read}[270] == 12_345

    records = read_recordings([tmp_path / "kept" / "recording"])
    assert f"{len(records.requests):,} requests, {len(records.steps):,} of" in kept["results.txt"]
    assert {process.settings["--max-cudagraph-capture-size"] for process in records.processes} == {"32"}
    assert all(rank.step_ns for rank in records.ranks) and len(records.ranks) == len(records.steps)
    assert any(len(sample.pids) == 2 and records.processes[0].pid in sample.pids for sample in records.gpus)
    verdicts = list(diagnose(records, records.requests))
    assert len(verdicts) == len(records.requests) and all(verdict.from_steps for verdict in verdicts)


def test_wrong_readings_and_costly_probes_fail_and_cuda_is_skipped_without_torch(check, gpus, tmp_path):
    gpus.set(0, sm_clock_mhz=900, hw_thermal_ns_total=1, throttle_mask=0, pids=[], power_w=None, mean_power_w=None)
    gpus.set(0, mig=[Mig("MIG-1")])
    gpus.set(1, lost=True)
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError('No module named torch')")
    done = check("--max-cpu-percent=1e-9", PYTHONPATH=str(tmp_path))
    assert (done.returncode, named("FAIL", done)) == (1, ["NVML against nvidia-smi", "Cost of the probes"])
    assert [line.strip() for line in done.stdout.splitlines() if line.startswith("   ")] == [
        "GPU 0 sm_clock_mhz: nvidia-smi has 1410, the probes 900 to 900",
        "GPU 0 power_w: nvidia-smi has 290.11, the probes nothing",
        "GPU 0 hw_thermal_ns_total: nvidia-smi has 12000, the probes 1 to 1",
        "GPU 0 throttle_mask: nvidia-smi has 1, the probes [0]",
        "GPU 0 pids: nvidia-smi has [7], the probes []",
        "GPU 0 mig_count: nvidia-smi has 0, the probes 1 to 1",
        f"{gpus.uuids[1]}: the probes gave no reading",
    ]
    assert named("SKIP", done) == NEED_TORCH
    assert "cannot import torch" in done.stdout


def test_each_cuda_check_can_fail(check):
    done = check(FAKE_TORCH="wrong_events,syncing_events,slowed_by_probes,blind_to_capture", FAKE_SMI_EXIT="9")
    assert (done.returncode, named("FAIL", done)) == (1, ["NVML against nvidia-smi", *CUDA_CHECKS])
    for evidence in ("exited 9", "50.0% apart", "µs of the host's time", "+10.0%", "stream is capturing"):
        assert evidence in done.stdout


def test_each_check_on_the_engine_can_fail(check):
    done = check(FAKE_TORCH="slow_replays,hidden_neighbour,costly_events")
    assert {"A graph miss", "A neighbour process", "Token time"} <= set(named("FAIL", done))
    assert "NVML does not list it" in done.stdout and "recorder and probes: +" in done.stdout
    done = check(FAKE_TORCH="bad_events")
    assert {"The recording", "Token time"} <= set(named("FAIL", done))


def test_the_engine_runs_without_nvml_on_a_cpu(tmp_path):
    command = [sys.executable, "-S", SCRIPTS / "check.py", "--device=cpu", "--save", tmp_path, *QUICK]
    done = subprocess.run(command, env={"PYTHONPATH": str(FAKES)}, capture_output=True, text=True)
    assert (named("PASS", done), named("SKIP", done)) == (["The recording", "Token time"], ["A graph miss"]), done
    assert read_recordings([tmp_path / "recording"]).steps


@pytest.mark.parametrize(
    ("added_us", "passed"),
    [([40, 50, 60, 50, 50], True), ([400, 410, 390, 400, 400], False), ([0, 900, -700, 9, 0], None)],
)
def test_token_time_is_judged_only_beyond_its_noise(monkeypatch, added_us, passed):
    monkeypatch.syspath_prepend(SCRIPTS)
    known = set(sys.modules)
    compare = runpy.run_path(SCRIPTS / "engine_checks.py")["compare"]
    for name in {path.stem for path in SCRIPTS.glob("*.py")} - known:
        sys.modules.pop(name, None)
    drifting = [[5_000_000 + 1_000_000 * turn] for turn in range(5)]
    recorded = [[ns + 1000 * us] for [ns], us in zip(drifting, added_us, strict=True)]
    assert compare({"nothing": drifting, "recorder": recorded}, max_us=200)[0] is passed


def test_a_missing_nvidia_smi_and_slow_probes_fail_and_a_cpu_only_torch_is_skipped(check, tmp_path):
    done = check("--min-hz=1000", FAKE_TORCH="no_cuda", PATH=str(tmp_path))
    assert "FAIL  NVML against nvidia-smi: nvidia-smi is not on PATH" in done.stdout
    assert "FAIL  Cost of the probes" in done.stdout
    assert (done.returncode, named("SKIP", done)) == (1, NEED_TORCH)


@pytest.mark.parametrize(("driver", "cause"), [({"error": 9}, "not loaded"), ({"gpus": 0}, "lists no GPU")])
def test_no_gpu_is_one_line_and_exit_2(check, gpus, driver, cause):
    gpus.set_driver(**driver)
    done = check()
    (line,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in line


def test_real_nvidia_smi_output_is_read_and_the_probes_carry_its_values(shared, tmp_path, watch):
    parse = runpy.run_path(SCRIPTS / "smi.py")["parse"]
    files = sorted((shared / "public" / "nvidia-smi-xml").glob("*.xml"))
    real = {path.stem: next(iter(parse(path.read_text()).values())) for path in files}
    assert real["rtx-4000-sff-ada-v13"]["power_cap_ns_total"] == 4_251_825_415_000
    assert (real["tesla-t4"]["memory_used_bytes"], real["tesla-t4"]["pids"]) == (1032 * MIB, [5762])
    assert real["a100-sxm4-v12"]["mig_count"] == 4 and "utilization_percent" not in real["a100-sxm4-v12"]

    gpus = StandIn(tmp_path, gpus=len(real))
    for index, values in enumerate(real.values()):
        del values["mig_count"]
        gpus.set(index, **values)
    samples, _ = watch(gpus, started=False).survey(30)
    for sample, values in zip(samples, real.values(), strict=True):
        if values.get("throttle_mask", 0) & 0x4:  # The stand-in's counter is running.
            values.pop("power_cap_ns_total", None)
        assert {key: getattr(sample, key) for key in values} == values
