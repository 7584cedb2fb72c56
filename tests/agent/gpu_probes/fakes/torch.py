"""Enough of torch for gpu_probes/check.py: one stream on a simulated clock, so that results do not depend on load.

FAKE_TORCH names a fault: `no_cuda`, `wrong_events`, `syncing_events`, `blind_to_capture`, `slowed_by_probes`.
"""

import contextlib
import os
import time
from types import SimpleNamespace

FAULTS = os.environ.get("FAKE_TORCH", "").split(",")
state = SimpleNamespace(host_ns=0, device_ns=0, capturing=None, monitors=0)
time.perf_counter_ns = lambda: state.host_ns


def launch(cost_ns, effect=lambda: None):
    state.host_ns += 2_000
    if state.capturing is not None:
        state.capturing.append((cost_ns, effect))
        return
    state.device_ns = max(state.device_ns, state.host_ns) + cost_ns
    effect()


def forbid_during_capture():
    if state.capturing is not None:
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")


def synchronize():
    forbid_during_capture()
    state.host_ns = max(state.host_ns, state.device_ns)


class Tensor:
    value = 0

    def add_(self, more):
        launch(3_000, lambda: setattr(self, "value", self.value + more))

    def item(self):
        synchronize()
        return self.value


def zeros(*shape, device):
    return Tensor()


randn = zeros


def mm(left, right, out):
    launch(3_300_000 if "slowed_by_probes" in FAULTS and state.monitors else 3_000_000)


class Event:
    def __init__(self, enable_timing=False):
        self.timing = enable_timing

    def record(self):
        launch(0)
        self.at_ns = state.device_ns
        if "syncing_events" in FAULTS:
            synchronize()

    def query(self):
        forbid_during_capture()
        return self.at_ns <= state.host_ns

    def elapsed_time(self, end):
        if not (self.timing and self.query() and end.query()):
            raise RuntimeError("CUDA error: device not ready")
        return (end.at_ns - self.at_ns) / 1e6 * (0.5 if "wrong_events" in FAULTS else 1)


class CUDAGraph(list):
    def replay(self):
        for kernel in self:
            launch(*kernel)


@contextlib.contextmanager
def graph(target):
    synchronize()
    state.capturing = target
    try:
        yield
    finally:
        state.capturing = None


cuda = SimpleNamespace(
    Event=Event,
    CUDAGraph=CUDAGraph,
    graph=graph,
    synchronize=synchronize,
    is_available=lambda: "no_cuda" not in FAULTS,
    is_current_stream_capturing=lambda: state.capturing is not None and "blind_to_capture" not in FAULTS,
)

if "slowed_by_probes" in FAULTS:
    from laggard.agent.gpu_probes import GpuMonitor

    def counting(method, change):
        def counted(monitor):
            state.monitors += change
            method(monitor)

        return counted

    GpuMonitor.start, GpuMonitor.stop = counting(GpuMonitor.start, 1), counting(GpuMonitor.stop, -1)
