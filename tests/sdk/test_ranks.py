"""No GPU runs these: a fake `torch.cuda` keeps the rules that the real one has."""

import sys
import threading
from types import SimpleNamespace

import pytest

from laggard.engines.vllm.worker import sample_on_device
from laggard.records import wire
from laggard.sdk import Recorder
from laggard.sdk.cuda import MAX_PENDING, CudaTimer


class Cuda:
    """It has no `synchronize`, and neither have its events."""

    def __init__(self):
        self.queued_ms = self.done_ms = 0.0
        self.capturing = self.broken = False
        self.owner, self.made = threading.get_ident(), 0

    def is_current_stream_capturing(self):
        return self.capturing

    def get_device_properties(self, device):
        return SimpleNamespace(uuid="5eed")

    def Event(self, enable_timing):
        self.made += 1
        return Event(self)

    def touch(self):
        assert not self.capturing
        assert threading.get_ident() == self.owner
        if self.broken:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")


class Event:
    def __init__(self, cuda):
        self.cuda = cuda

    def record(self):
        self.cuda.touch()
        self.at_ms = self.cuda.queued_ms

    def query(self):
        self.cuda.touch()
        return self.at_ms <= self.cuda.done_ms

    def elapsed_time(self, end):
        assert end.query()
        return end.at_ms - self.at_ms


@pytest.fixture
def cuda(monkeypatch):
    cuda = Cuda()
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    return cuda


def launch(timer, cuda, tag, ms=5):
    timer.begin()
    cuda.queued_ms += ms
    timer.end(tag)
    return timer.collect()


def test_a_gpu_step_gets_the_gpus_time_once_the_gpu_has_passed_it(recorder, agent, cuda):
    rank = recorder.rank(3, device="cuda:0", times_collectives=True)
    for number, ms in ((1, 40), (2, 7), (3, 9)):
        cuda.done_ms = cuda.queued_ms
        with rank.step(number), rank.collective():
            cuda.queued_ms += ms
    recorder.close()
    steps = agent.of(wire.RankStepped, 2)
    assert [(s.step, s.step_ns, s.collective_ns) for s in steps] == [(1, 40_000_000, None), (2, 7_000_000, None)]
    assert agent.of(wire.Hello)[-1].facts["gpu"] == "GPU-5eed"
    assert cuda.made == 2


def test_nothing_is_touched_during_a_capture(cuda):
    timer = CudaTimer(cuda)
    launch(timer, cuda, "before")
    cuda.capturing, cuda.done_ms = True, 100
    assert launch(timer, cuda, "captured") == []
    cuda.capturing = False
    assert timer.collect() == [("before", 5_000_000), ("captured", None)]


def test_nothing_is_touched_from_another_thread(cuda):
    timer, seen = CudaTimer(cuda), []
    launch(timer, cuda, "own")
    cuda.done_ms = 100
    thread = threading.Thread(target=lambda: seen.append(launch(timer, cuda, "other")))
    thread.start()
    thread.join()
    assert (seen, timer.collect()) == ([[]], [("own", 5_000_000), ("other", None)])


def test_a_hung_gpu_does_not_grow_memory(cuda):
    timer = CudaTimer(cuda)
    given_up = [ns for number in range(1000) for _, ns in launch(timer, cuda, number)]
    assert given_up == [None] * len(given_up)
    assert len(given_up) >= 1000 - MAX_PENDING


def test_a_cuda_error_stops_the_timing_and_not_the_engine(agent, cuda):
    recorder = Recorder(socket=agent.listen().path)
    rank = recorder.rank(0, device="cuda")
    cuda.broken = True
    with rank.step(1):
        pass
    recorder.close()
    assert agent.of(wire.RankStepped)[0].step_ns is None
    assert "a CUDA event failed" in str(agent.of(wire.Hello)[-1].facts["not_visible"])


@pytest.mark.parametrize(
    ("device", "promised", "timed", "collectives"),
    [("cpu", True, True, 2), ("cpu", False, True, None), ("xpu", True, False, None)],
)
def test_the_hosts_clock_counts_only_where_it_measures(recorder, agent, device, promised, timed, collectives):
    rank = recorder.rank(0, device=device, times_collectives=promised)
    with rank.step(1), rank.collective(), rank.collective():
        pass
    [step] = agent.of(wire.RankStepped)
    assert (step.step_ns is not None, step.collectives) == (timed, collectives)


def test_one_collective_a_step_can_be_sampled_on_the_gpu(recorder, agent, cuda):
    def gather(ms):
        cuda.queued_ms += ms
        return "logits"

    rank, group = (
        recorder.rank(0, device="cuda"),
        SimpleNamespace(use_custom_op_call=True, _all_gather_out_place=gather),
    )
    sample_on_device(group, rank.sample_collective)
    assert group._all_gather_out_place(50) == "logits"  # Warm-up, outside any step.
    for number in (1, 2):
        cuda.done_ms = cuda.queued_ms
        with rank.step(number):
            cuda.queued_ms += 10
            group._all_gather_out_place(3)
            group._all_gather_out_place(1)
    [step] = agent.of(wire.RankStepped)
    assert (step.step_ns, step.sampled_collective_ns, step.collective_ns) == (14_000_000, 3_000_000, None)
