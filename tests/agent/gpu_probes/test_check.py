"""gpu_probes/check.py as an operator runs it, on the stand-in, a fake nvidia-smi and a fake torch."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.nvml.standin import MIB, Mig, StandIn

SCRIPTS = Path(__file__).parents[3] / "gpu_probes"
FAKES = Path(__file__).with_name("fakes")
CUDA_CHECKS = [
    "Event timing against a synchronised timing",
    "Cost of event timing",
    "Probes beside GPU work",
    "A step during graph capture",
]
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
def check(gpus):
    for index in (0, 1):
        gpus.set(index, pids=[7], throttle_mask=0x1, hw_thermal_ns_total=12_345)
    xml = f"<nvidia_smi_log>{''.join(GPU_XML.format(uuid=uuid) for uuid in gpus.uuids)}</nvidia_smi_log>"

    def run(*args, **env):
        fakes = {"PATH": str(FAKES), "PYTHONPATH": str(FAKES), "FAKE_SMI_XML": xml}
        command = [
            sys.executable,
            SCRIPTS / "check.py",
            "--seconds=0.4",
            "--max-cpu-percent=1000",
            "--min-hz=0.01",
            *args,
        ]
        return subprocess.run(command, env=os.environ | gpus.env | fakes | env, capture_output=True, text=True)

    return run


def named(word, done):
    return [line[6:].partition(":")[0] for line in done.stdout.splitlines() if line.startswith(word)]


def test_a_sound_machine_passes_and_its_readings_are_kept(check, gpus, tmp_path):
    done = check("--save", tmp_path / "kept")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "7 passed, 0 failed, 0 skipped"), done
    kept = {path.name: path.read_text() for path in (tmp_path / "kept").iterdir()}
    assert gpus.uuids[1] in kept["nvidia-smi.xml"] and gpus.uuids[1] in kept["samples.jsonl"]
    assert kept["results.txt"].count("PASS") == 7
    calls = [call for call in json.loads(kept["nvml.json"]) if call["gpu"] == 1]
    assert next(call["value"] for call in calls if call["call"].endswith("PowerUsage")) == 280_000
    read = next(call["value"] for call in calls if call["call"].endswith("FieldValues"))
    assert {field["fieldId"]: field["value"] for field in read}[270] == 12_345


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
    assert named("SKIP", done) == CUDA_CHECKS
    assert "cannot import torch" in done.stdout


def test_each_cuda_check_can_fail(check):
    done = check(FAKE_TORCH="wrong_events,syncing_events,slowed_by_probes,blind_to_capture", FAKE_SMI_EXIT="9")
    assert (done.returncode, named("FAIL", done)) == (1, ["NVML against nvidia-smi", *CUDA_CHECKS])
    for evidence in ("exited 9", "50.0% apart", "µs of the host's time", "+10.0%", "stream is capturing"):
        assert evidence in done.stdout


def test_a_missing_nvidia_smi_and_slow_probes_fail_and_a_cpu_only_torch_is_skipped(check, tmp_path):
    done = check("--min-hz=1000", FAKE_TORCH="no_cuda", PATH=str(tmp_path))
    assert "FAIL  NVML against nvidia-smi: nvidia-smi is not on PATH" in done.stdout
    assert "FAIL  Cost of the probes" in done.stdout
    assert (done.returncode, named("SKIP", done)) == (1, CUDA_CHECKS)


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
