"""A broken driver or GPU stops nothing else. A call that blocked would run into the tests' time limit."""

import ctypes.util
import time

import pytest

from lab.process import eventually
from laggard.agent.gpu_probes import GpuMonitor, notes
from laggard.errors import LaggardError
from tests.nvml.standin import StandIn


def kinds(monitor, uuid):
    return [event.kind for event in monitor.events if event.uuid == uuid]


def test_hanging_gpus_stop_neither_the_others_nor_their_own_xids(tmp_path, watch):
    gpus = StandIn(tmp_path, gpus=4)
    monitor = watch(gpus, hung_after_s=0.4)
    assert monitor.wait_until_read(30)
    gpus.set(0, hang=True)
    gpus.set(2, hang=True, xid=119)
    monitor.until(
        lambda: "hung" in kinds(monitor, gpus.uuids[0]) and {"hung", "xid"} <= {*kinds(monitor, gpus.uuids[2])}
    )
    monitor.samples.clear()
    monitor.fresh(1), monitor.fresh(3)
    assert {sample.index for sample in monitor.samples} == {1, 3}
    assert {notes.hung(index, gpus.uuids[index]) for index in (0, 2)} <= {*monitor.not_visible()}
    assert kinds(monitor, gpus.uuids[0]) == ["hung"]

    released_ns = time.time_ns()
    gpus.set(0, hang=False)
    monitor.fresh(0)
    assert min(sample.t_ns for sample in monitor.samples if sample.index == 0) > released_ns
    assert gpus.uuids[0] not in " ".join(monitor.not_visible())
    monitor.stop()


def test_a_lost_gpu_is_reported_once_and_read_again_when_it_returns(gpus, watch):
    gpus.set(0, pids=[41])
    monitor = watch(gpus)
    assert monitor.wait_until_read(30)
    gpus.set(0, lost=True, xid=79)
    monitor.until(lambda: {"lost", "xid"} <= {*kinds(monitor, gpus.uuids[0])})
    monitor.samples.clear()
    monitor.until(lambda: len(monitor.samples) > 8)
    assert {sample.index for sample in monitor.samples} == {1}
    assert monitor.not_visible() == [notes.lost(0, gpus.uuids[0])]
    assert monitor.gpu_of_pid(41) == gpus.uuids[0]
    assert kinds(monitor, gpus.uuids[0]).count("lost") == 1

    gpus.set(0, lost=False, uuid="GPU-replaced")
    back = monitor.fresh(0)
    assert back.uuid == "GPU-replaced"
    assert monitor.not_visible() == []


def test_a_survey_reads_the_gpus_that_answer_and_names_the_rest(tmp_path, watch):
    gpus = StandIn(tmp_path, gpus=3)
    gpus.set(0, lost=True)
    gpus.set(1, error=4)
    samples, lines = watch(gpus, started=False).survey(30)
    assert [sample.uuid for sample in samples] == [gpus.uuids[2]]
    assert samples[0].sm_clock_mhz > 0
    assert lines == [
        "GPU 0 is lost, so it has no readings. Look for an Xid in dmesg, then reset it or reboot.",
        "GPU 1 has no readings: this user may not open it. Give it access to /dev/nvidia*.",
    ]


def test_a_driver_that_hangs_at_start_blocks_no_caller(gpus, watch):
    gpus.set_driver(hang=True)
    monitor = watch(gpus, hung_after_s=0.05)
    assert monitor.until(monitor.not_visible) == [notes.START_HUNG]
    assert (monitor.drain(), monitor.gpu_of_pid(1)) == (([], []), "")
    samples, lines = monitor.survey(0.1)
    assert (samples, lines[-1]) == ([], notes.unfinished(0.1))
    monitor.stop()


def test_a_driver_that_comes_late_is_picked_up(gpus, watch):
    gpus.set_driver(error=9)
    monitor = watch(gpus)
    assert "driver is not loaded" in monitor.until(monitor.not_visible)[0]
    gpus.set_driver(error=18)
    monitor.until(lambda: "differ in version" in monitor.not_visible()[0])
    gpus.set_driver(error=0, gpus=0)
    monitor.until(lambda: monitor.not_visible() == [notes.NO_GPUS])
    gpus.set_driver(gpus=1)
    assert monitor.fresh(0).uuid == gpus.uuids[0]
    assert monitor.not_visible() == []


def test_no_driver_is_one_line_that_says_how_to_get_one(gpus, watch):
    if ctypes.util.find_library("nvidia-ml"):
        pytest.skip("this machine has an NVIDIA driver")
    gpus.env = {}
    samples, (line,) = watch(gpus, started=False).survey(30)
    assert samples == []
    assert "no NVIDIA driver" in line and "NVIDIA_DRIVER_CAPABILITIES=utility" in line


def test_an_undrained_monitor_counts_what_it_drops_and_can_be_restarted(gpus, watch):
    monitor = watch(gpus, max_samples=3)
    assert eventually(monitor.take_dropped) >= 1
    monitor.stop()
    assert len(monitor.drain()[0]) == 3
    monitor.take_dropped()
    assert monitor.take_dropped() == 0
    monitor.start()
    assert monitor.fresh(1).uuid == gpus.uuids[1]


@pytest.mark.parametrize("hz", [0, -1, float("nan"), float("inf")])
def test_a_rate_that_makes_no_sense_is_refused(hz):
    with pytest.raises(LaggardError, match="above 0"):
        GpuMonitor(host="", clock=time.time_ns, hz=hz)
