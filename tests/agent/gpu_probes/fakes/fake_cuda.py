"""A stand-in for `torch.cuda`: one stream on a simulated clock, with CUDA's rules for events and graph capture.

- A call that waits or asks during a capture fails, and spoils the capture.
- An ordinary event that was captured cannot be read. An external one is recorded anew by each replay.
- A graph does not keep its events alive.
- With the fault `late_events`, a replay's event keeps its old time until the GPU reaches it.
"""

import contextlib
import weakref

LAUNCH_NS = 2_000


class Cuda:
    def __init__(self, faults=()):
        self.faults, self.host_ns, self.device_ns, self.syncs = faults, 0, 0, 0
        self.slowdown = 1
        self.capturing, self._spoiled = None, False
        self.Event = type("Event", (_Event,), {"cuda": self})
        self.CUDAGraph = type("CUDAGraph", (_Graph,), {"cuda": self})

    def is_available(self):
        return "no_cuda" not in self.faults

    def is_current_stream_capturing(self):
        return self.capturing is not None and "blind_to_capture" not in self.faults

    def get_device_properties(self, device):
        return None

    def launch(self, cost_ns, effect=None):
        """`cost_ns` may be a function, for a kernel whose time differs between replays."""
        self.host_ns += LAUNCH_NS
        if self.capturing is None:
            self.execute([(cost_ns, effect)])
        else:
            self.capturing.append((cost_ns, effect))

    def execute(self, kernels):
        self.device_ns = max(self.device_ns, self.host_ns)
        for cost_ns, effect in kernels:
            self.device_ns += (cost_ns() if callable(cost_ns) else cost_ns) * self.slowdown
            if effect:
                effect()

    def synchronize(self):
        self.forbid_during_capture()
        self.syncs += 1
        self.host_ns = max(self.host_ns, self.device_ns)

    def forbid_during_capture(self):
        if self.capturing is not None:
            self._spoiled = True
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    @contextlib.contextmanager
    def graph(self, graph):
        self.synchronize()
        graph.capture_begin()
        try:
            yield
        finally:
            graph.capture_end()


class _Event:
    def __init__(self, enable_timing=False, **options):
        if options and "no_external" in self.cuda.faults:
            raise TypeError("Event.__new__() got an unexpected keyword argument 'external'")
        self._timing, self._external = enable_timing, options.get("external", False)
        self._times, self._captured = [], False

    def record(self):
        cuda, alive, in_graph = self.cuda, weakref.ref(self), self.cuda.capturing is not None
        self._captured = in_graph and not self._external

        def stamp():
            if (event := alive()) is None:
                raise RuntimeError("CUDA error: a graph's event was destroyed")
            earlier = event._times if in_graph and "late_events" in cuda.faults else []
            event._times = [*earlier, cuda.device_ns]

        cuda.launch(0, None if self._captured else stamp)
        if "syncing_events" in cuda.faults and not in_graph:
            cuda.synchronize()

    def _passed(self):
        self.cuda.forbid_during_capture()
        if self._captured:
            raise RuntimeError("CUDA error: operation not permitted on an event last recorded in a capturing stream")
        return [ns for ns in self._times if ns <= self.cuda.host_ns]

    def query(self):
        return bool(self._passed()) or not self._times

    def elapsed_time(self, end):
        if not (self._timing and end._timing and self._passed() and end._passed()) or "bad_events" in self.cuda.faults:
            raise RuntimeError("CUDA error: device not ready")
        return (end._passed()[-1] - self._passed()[-1]) / 1e6 * (0.5 if "wrong_events" in self.cuda.faults else 1)

    def synchronize(self):
        self._passed()
        self.cuda.syncs += 1
        self.cuda.host_ns = max([self.cuda.host_ns, *self._times])


class _Graph:
    def capture_begin(self):
        self.cuda.capturing = self._kernels = []
        self.cuda._spoiled = False

    def capture_end(self):
        self.cuda.capturing = None
        if self.cuda._spoiled:
            raise RuntimeError("CUDA error: operation failed, since a call was made when stream is capturing")

    def replay(self):
        self.cuda.host_ns += LAUNCH_NS * (len(self._kernels) if "slow_replays" in self.cuda.faults else 1)
        self.cuda.execute(self._kernels)
