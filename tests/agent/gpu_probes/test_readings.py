"""What the real binding reads from the stand-in."""

import dataclasses

import pytest

from tests.nvml.standin import DEFAULTS, MIB, NOT_AVAILABLE, Error, Mig, StandIn

COUNTERS = {
    "power_cap_ns_total": 4_251_825_415_000,
    "sync_boost_ns_total": 2_000,
    "sw_thermal_ns_total": 3_000,
    "hw_thermal_ns_total": 4_000,
    "power_brake_ns_total": 5_000,
}


def test_every_field_is_read_from_its_own_gpu(gpus, watch):
    values = COUNTERS | {
        "name": "Tesla T4",
        "sm_clock_mhz": 585,
        "max_sm_clock_mhz": 1590,
        "memory_clock_mhz": 5000,
        "temperature_c": 40,
        "memory_temperature_c": 44,
        "power_w": 26.78,
        "power_limit_w": 70.0,
        "utilization_percent": 0,
        "memory_utilization_percent": 7,
        "memory_used_bytes": 1032 * MIB,
        "memory_total_bytes": 15360 * MIB,
        "throttle_mask": 0x1,
        "ecc_corrected_total": 6,
        "ecc_uncorrected_total": 1,
    }
    gpus.set(1, **values, pids=(675, 5762))
    monitor = watch(gpus)
    sample = monitor.fresh(1)
    assert dataclasses.asdict(sample) == values | {
        "t_ns": sample.t_ns,
        "uuid": gpus.uuids[1],
        "host": "node-1",
        "index": 1,
        "pids": [675, 5762],
        "mig_uuids": [],
    }
    first = monitor.samples[0]
    assert (first.uuid, first.sm_clock_mhz, first.pids) == (gpus.uuids[0], 1410, [])
    assert monitor.not_visible() == []


def test_a_gpu_heats_up(gpus, watch):
    monitor = watch(gpus)
    assert monitor.fresh(0).sw_thermal_ns_total == 0
    gpus.set(0, temperature_c=91, sm_clock_mhz=900, throttle_mask=0x20)
    hot = monitor.fresh(0)
    assert (hot.temperature_c, hot.sm_clock_mhz, hot.throttle_mask, hot.power_cap_ns_total) == (91, 900, 0x20, 0)
    assert 0 < hot.sw_thermal_ns_total < monitor.fresh(0).sw_thermal_ns_total
    assert monitor.fresh(1).temperature_c == 54


@pytest.mark.parametrize(("version", "all_five"), [("570.86.15", False), ("580.65.06", True), ("580.82.07", True)])
def test_throttle_counters_follow_the_driver_version(gpus, watch, version, all_five):
    gpus.set_driver(version=version)
    gpus.set(0, **COUNTERS)
    sample = watch(gpus).fresh(0)
    absent = {} if all_five else {"hw_thermal_ns_total": None, "power_brake_ns_total": None}
    assert {key: getattr(sample, key) for key in COUNTERS} == COUNTERS | absent


def test_not_available_is_none_and_never_a_number(gpus, watch):
    narrow = ["sm_clock_mhz", "memory_clock_mhz", "temperature_c", "utilization_percent"]
    wide = ["memory_used_bytes", "throttle_mask", "ecc_corrected_total"]
    gpus.set(0, **dict.fromkeys(narrow, 2**32 - 1), **dict.fromkeys(wide, NOT_AVAILABLE), memory_temperature_c=0)
    gpus.set(0, power_w=(2**32 - 1) / 1000, power_cap_ns_total=2**63, throttle_mask=2**63)
    sample = watch(gpus).fresh(0)
    unmeasured = [*narrow, *wide, "memory_temperature_c", "power_w", "power_cap_ns_total"]
    assert {key: getattr(sample, key) for key in unmeasured} == dict.fromkeys(unmeasured)
    assert sample.power_limit_w == 500


def test_fields_that_fail_are_named_and_cost_no_other_field(gpus, watch):
    for index in (0, 1):
        gpus.set(index, memory_temperature_c=None)
    gpus.set(1, ecc_corrected_total=None, pids=Error(4), sm_clock_mhz=Error(999), event_types=0x4, power_w=None)
    monitor = watch(gpus)
    assert monitor.wait_until_read(30)
    sample = monitor.fresh(1)
    assert (sample.ecc_corrected_total, sample.pids, sample.sm_clock_mhz) == (None, [], None)
    assert (sample.temperature_c, sample.power_w) == (54, DEFAULTS["mean_power_w"])
    assert sorted(monitor.not_visible()) == [
        "GPU readings that fail (NVML error 999; see nvidia-smi -q and dmesg): SM clock (GPU 1).",
        "GPU readings that need more privilege (run the agent as root): processes (GPU 1).",
        "Not offered by this GPU or driver: memory temperature, ECC counts (GPU 1), Xid errors (GPU 1).",
    ]
    gpus.set(1, sm_clock_mhz=1200, ecc_corrected_total=3)
    assert monitor.fresh(1, lambda sample: sample.sm_clock_mhz and sample.ecc_corrected_total).sm_clock_mhz == 1200
    assert "SM clock" not in " ".join(monitor.not_visible())


def test_an_old_driver_is_read_through_the_calls_that_it_has(tmp_path, watch):
    newer = ["TemperatureV", "MemoryInfo_v2", "CurrentClocksEventReasons", "ComputeRunningProcesses_v3", "FieldValues"]
    without = [f"nvmlDeviceGet{name}" for name in [*newer, "MigMode"]] + ["nvmlEventSetWait_v2"]
    gpus = StandIn(tmp_path, gpus=1, driver_version="470.82.01", without=without)
    gpus.set(0, pids=[7], throttle_mask=0x4)
    monitor = watch(gpus)
    sample = monitor.fresh(0)
    assert (sample.temperature_c, sample.throttle_mask, sample.pids, sample.power_w) == (54, 0x4, [7], 280)
    assert sample.memory_used_bytes == DEFAULTS["memory_used_bytes"] + DEFAULTS["memory_reserved_bytes"]
    assert sample.power_cap_ns_total is None
    monitor.until(lambda: "Xid" in monitor.not_visible()[0])
    assert monitor.not_visible() == [
        "Not offered by this GPU or driver: throttle counters, memory temperature, Xid errors."
    ]


def test_pids_and_mig_devices_lead_to_their_physical_gpu(gpus, watch):
    slices = [Mig("MIG-aa11", pids=(30, 31)), Mig("MIG-bb22", pids=(30,))]
    gpus.set(0, pids=[10, 31])
    gpus.set(1, mig=slices)
    monitor = watch(gpus)
    sample = monitor.fresh(1)
    assert sample.mig_uuids == ["MIG-aa11", "MIG-bb22"]
    assert (sample.pids, sample.utilization_percent) == ([30, 31], None)
    monitor.fresh(0)
    assert [monitor.gpu_of_pid(pid) for pid in (10, 30, 31, 99)] == [*gpus.uuids, "", ""]
    assert {monitor.parent_of(uuid) for uuid in ("MIG-bb22", "GPU-bb22", "bb22")} == {gpus.uuids[1]}
    others = [gpus.uuids[0], "MIG-cc33", ""]
    assert [monitor.parent_of(uuid) for uuid in others] == others
    gpus.set(0, pids=[11])
    monitor.fresh(0, lambda sample: sample.pids == [11])
    assert (monitor.gpu_of_pid(10), monitor.gpu_of_pid(11)) == ("", gpus.uuids[0])


def test_errors_arrive_as_events_and_a_storm_as_one(gpus, watch):
    gpus.set(0, event_types=0x8)  # Asking this one for ECC events too would lose its Xids.
    monitor = watch(gpus)
    assert monitor.wait_until_read(30)
    gpus.set(0, xid=13)
    for _ in range(200):
        gpus.set(1, ecc_corrected=True)
    gpus.set(1, ecc_uncorrected=True, xid=48)
    monitor.until(lambda: {13, 48} <= {event.code for event in monitor.events})
    assert {(event.uuid, event.kind, event.code, event.host) for event in monitor.events} == {
        (gpus.uuids[0], "xid", 13, "node-1"),
        (gpus.uuids[1], "ecc_corrected", None, "node-1"),
        (gpus.uuids[1], "ecc_uncorrected", None, "node-1"),
        (gpus.uuids[1], "xid", 48, "node-1"),
    }
    assert len(monitor.events) < 100
