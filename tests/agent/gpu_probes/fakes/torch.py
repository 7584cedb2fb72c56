"""Enough of torch for gpu_probes/check.py, on a simulated clock so that results do not depend on load.

FAKE_TORCH names faults: those of `fake_cuda`, and `slowed_by_probes`, `costly_events` and `hidden_neighbour`.
"""

import atexit
import os
import sys
import threading
import time
from pathlib import Path

from fake_cuda import Cuda

FAULTS = os.environ.get("FAKE_TORCH", "").split(",")
NVML = Path(os.environ["NVML_STANDIN_STATE"]) if "NVML_STANDIN_STATE" in os.environ else None
NEIGHBOUR = NVML and NVML.with_name("neighbour")
monitors = []


class SharedCuda(Cuda):
    def synchronize(self):
        super().synchronize()
        self.slowdown = 2 if NEIGHBOUR and NEIGHBOUR.exists() else 1


cuda = SharedCuda(FAULTS)
time.perf_counter_ns = lambda: cuda.host_ns
real_sleep = time.sleep


def sleep(seconds):
    if threading.current_thread() is threading.main_thread() and not monitors:
        cuda.host_ns += round(seconds * 1e9)
    real_sleep(seconds)


time.sleep = sleep


class Tensor:
    value = 0

    def __init__(self, rows):
        self.rows = rows

    def __getitem__(self, rows):
        return Tensor(rows.stop)

    def add_(self, more):
        if isinstance(more, Tensor):
            cuda.launch(1_000)
        else:
            cuda.launch(3_000, lambda: setattr(self, "value", self.value + more))

    def item(self):
        cuda.synchronize()
        return self.value


def zeros(*shape, device):
    return Tensor(shape[0])


randn = zeros


def mm(left, right, out):
    large_ns = 3_300_000 if "slowed_by_probes" in FAULTS and monitors else 3_000_000
    cuda.launch(large_ns if left.rows > 1000 else 1_000)


def set_num_threads(count):
    pass


def list_in_nvml(*pids):
    with NVML.open("a") as state:
        state.write(f"0 pids {''.join(f'{pid},' for pid in pids)} 0 0\n")


if "neighbour" in sys.argv and NVML and "hidden_neighbour" not in FAULTS:
    NEIGHBOUR.touch()
    list_in_nvml(os.getppid(), os.getpid())
    atexit.register(NEIGHBOUR.unlink)
    atexit.register(list_in_nvml, os.getppid())

if "costly_events" in FAULTS:
    plain_query = cuda.Event.query

    def slow_query(event):
        cuda.host_ns += 300_000
        return plain_query(event)

    cuda.Event.query = slow_query

if "slowed_by_probes" in FAULTS:
    from laggard.agent.gpu_probes import GpuMonitor

    plain_start, plain_stop = GpuMonitor.start, GpuMonitor.stop
    GpuMonitor.start = lambda monitor: (monitors.append(monitor), plain_start(monitor))
    GpuMonitor.stop = lambda monitor: (monitors.pop(), plain_stop(monitor))
