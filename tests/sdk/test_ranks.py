"""No GPU runs these: a fake `torch.cuda` keeps the rules that the real one has."""

import gc
import sys
import threading
import weakref
from time import monotonic_ns
from types import SimpleNamespace

import pytest

from laggard.engines.vllm import worker
from laggard.engines.vllm.scheduler import STEP_TAG
from laggard.engines.vllm.worker import sample_in_graphs, sample_on_device
from laggard.records import wire
from laggard.sdk import Recorder
from laggard.sdk.cuda import MAX_PENDING, CudaTimer
from tests.agent.gpu_probes.fakes import fake_cuda

MS = 1_000_000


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


class Graphed:
    """A tensor-parallel rank whose model is one graph: three all-reduces in about 20 ms, and then the gather."""

    def __init__(self, monkeypatch, recorder, *faults, fused=False):
        self.cuda = cuda = fake_cuda.Cuda(faults)
        self.wait_ms = 0
        flashinfer = SimpleNamespace(allreduce_fusion=cuda.launch)
        monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
        monkeypatch.setitem(sys.modules, "flashinfer.comm", flashinfer)
        self.rank = recorder.rank(0, device="cuda")
        self.group = group = SimpleNamespace(use_custom_op_call=True, _all_gather_out_place=cuda.launch)
        group._all_reduce_out_place = (lambda ns: flashinfer.allreduce_fusion(ns)) if fused else cuda.launch
        sample_on_device(group, self.rank.sample_collective)
        sample_in_graphs(group, self.rank.sample_collective)
        self._later = flashinfer.allreduce_fusion if fused else group._all_reduce_out_place
        self.graph = self.capture()

    def forward(self):
        self.group._all_reduce_out_place(MS // 10)
        self._later(lambda: self.wait_ms * MS)
        self._later(20 * MS)

    def capture(self):
        with self.cuda.graph(graph := self.cuda.CUDAGraph()):
            self.forward()
        return graph

    def step(self, number, wait_ms, run=None):
        self.wait_ms = wait_ms
        with self.rank.step(number):
            (run or self.graph.replay)()
            self.group._all_gather_out_place(7 * MS)

    def sampled_ms(self, agent, count):
        assert self.cuda.syncs == 1  # The capture's own.
        self.cuda.synchronize()
        self.rank.idle()
        steps = agent.of(wire.RankStepped, count)
        assert all(step.step_ns for step in steps)
        return [step.sampled_collective_ns and round(step.sampled_collective_ns / MS) for step in steps]


@pytest.mark.parametrize("faults", [(), ("late_events",)])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("ahead_ms", "sampled"),
    [
        ([0, 0, 0], [1, 2, 3, 4]),
        ([10, 10, 10], [1, 2, 3, 4]),
        ([20, 20, 29.5], [1, 2, None, 4]),
        ([45, 45, 45], [None, None, None, 4]),
    ],
)
def test_a_replay_gets_its_own_collectives_time_or_none(monkeypatch, recorder, agent, faults, fused, ahead_ms, sampled):
    """The host launches each step when the GPU has `ahead_ms` of work left. After the collective come 27 ms."""
    rank = Graphed(monkeypatch, recorder, *faults, fused=fused)
    for number, ms in enumerate([*ahead_ms, 0], start=1):
        rank.step(number, wait_ms=number)
        rank.cuda.host_ns = max(rank.cuda.host_ns, rank.cuda.device_ns - round(ms * MS))
    assert rank.sampled_ms(agent, 4) == sampled


def test_a_replay_outside_any_step_does_not_pass_for_the_steps(monkeypatch, recorder, agent):
    rank = Graphed(monkeypatch, recorder)
    rank.step(1, wait_ms=1)
    rank.wait_ms = 9
    rank.graph.replay()
    assert rank.sampled_ms(agent, 1) == [None]


def test_a_step_without_a_graph_samples_the_gather(monkeypatch, recorder, agent):
    rank = Graphed(monkeypatch, recorder)
    rank.step(1, wait_ms=1, run=rank.forward)
    assert rank.sampled_ms(agent, 1) == [7]


def test_a_capture_within_a_step_survives_and_a_graph_is_not_kept_alive(monkeypatch, recorder, agent):
    rank = Graphed(monkeypatch, recorder)
    rank.step(1, wait_ms=1)
    rank.step(2, wait_ms=2, run=lambda: setattr(rank, "other", rank.capture()))
    gc.collect()
    rank.step(3, wait_ms=3, run=rank.other.replay)
    alive, rank.other, rank.cuda.syncs = weakref.ref(rank.other), None, 1
    assert alive() is None
    assert rank.sampled_ms(agent, 3) == [1, 7, 3]


def test_a_torch_without_external_events_costs_only_the_samples(monkeypatch, agent):
    recorder = Recorder(socket=agent.listen().path)
    rank = Graphed(monkeypatch, recorder, "no_external")
    rank.step(1, wait_ms=1)
    assert rank.sampled_ms(agent, 1) == [None]
    recorder.close()
    assert "sampling stopped" in str(agent.of(wire.Hello)[-1].facts["not_visible"])


def hooked_worker(monkeypatch, recorder, execute=lambda: None, runner_type="generate"):
    monkeypatch.setattr(worker.plugin, "recorder", lambda process: recorder)
    config = SimpleNamespace(model_config=SimpleNamespace(runner_type=runner_type))
    made = SimpleNamespace(rank=0, device="cpu", vllm_config=config, sample_tokens=lambda grammar: None)
    made.execute_model = lambda output: execute()
    worker.hook(made)
    return made


def scheduled(number):
    return SimpleNamespace(num_scheduled_tokens={"a": 1}, **{STEP_TAG: ("s", number)})


@pytest.mark.parametrize("runner_type", ["generate", "pooling"])
def test_an_early_pipeline_stage_has_a_row_for_each_step(monkeypatch, recorder, agent, runner_type):
    stage = hooked_worker(monkeypatch, recorder, runner_type=runner_type)
    for number in (1, 2):
        stage.execute_model(scheduled(number))
        if runner_type == "generate":
            stage.sample_tokens(None)
    assert [step.step for step in agent.of(wire.RankStepped, 2)] == [1, 2]


def test_a_compile_is_one_pause_round_the_compiler_and_its_hooks(monkeypatch, recorder, agent):
    seen, build = [], SimpleNamespace(_build=lambda: seen.append(monotonic_ns()))

    class JITFunction:
        def _do_compile(self, fails=False):
            seen.append(monotonic_ns())
            build._build()
            if fails:  # As vLLM's monitor does with --jit-monitor-mode=error.
                raise RuntimeError("JIT compilation during inference")
            return "kernel"

    def execute():
        elsewhere = threading.Thread(target=JITFunction()._do_compile)
        elsewhere.start()
        elsewhere.join()
        seen.clear()
        with pytest.raises(RuntimeError, match="during inference"):
            JITFunction()._do_compile(fails=True)
        return JITFunction()._do_compile()

    monkeypatch.setitem(sys.modules, "triton.runtime.jit", SimpleNamespace(JITFunction=JITFunction))
    monkeypatch.setitem(sys.modules, "triton.runtime.build", build)
    stage = hooked_worker(monkeypatch, recorder, execute)
    JITFunction()._do_compile()  # Warm-up.
    assert stage.execute_model(scheduled(1)) == "kernel"
    agent.of(wire.RankStepped)
    first, second = [pause for pause in agent.events if type(pause) is wire.Paused and pause.kind == "compile"]
    assert (
        first.start_ns <= seen[0] <= seen[1] <= first.end_ns <= second.start_ns <= seen[2] <= seen[3] <= second.end_ns
    )
