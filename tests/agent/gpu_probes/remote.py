"""A GpuMonitor in a child process: LD_LIBRARY_PATH is read only at start, and the stand-in cannot be unloaded.

Given `settings`, it is an agent's Devices.
"""

import os
import pickle
import subprocess
import sys
import time

DEADLINE_S = 30


class Remote:
    """Calls to its unknown attributes go to the monitor."""

    def __init__(self, env, **options):
        pipe = subprocess.PIPE
        self.child = subprocess.Popen([sys.executable, __file__], stdin=pipe, stdout=pipe, env=os.environ | env)
        self.samples, self.events = [], []
        self._ask(options)

    def __getattr__(self, method):
        return lambda *args: self._ask((method, args))

    def until(self, condition):
        """Drains into `samples` and `events` until the condition holds, and returns its value."""
        deadline_s = time.monotonic() + DEADLINE_S
        while time.monotonic() < deadline_s:
            samples, events = self.drain()
            self.samples += samples
            self.events += events
            if value := condition():
                return value
            time.sleep(0.01)
        raise AssertionError(f"gave up waiting: {self.not_visible()}, {self.samples[-2:]}, {self.events}")

    def fresh(self, index=0, condition=lambda sample: True):
        """A sample of this GPU that was begun after this call."""
        now_ns = time.time_ns()
        return self.until(
            lambda: next((s for s in self.samples if s.index == index and s.t_ns > now_ns and condition(s)), None)
        )

    def close(self):
        """Lets the child end by itself, and returns its exit status."""
        try:
            self.child.stdin.close()
            return self.child.wait(DEADLINE_S)
        finally:
            self.child.kill()
            self.child.stdout.close()

    def _ask(self, message):
        pickle.dump(message, self.child.stdin)
        self.child.stdin.flush()
        return pickle.load(self.child.stdout)


def serve():
    from laggard.agent.devices import Devices
    from laggard.agent.gpu_probes import GpuMonitor, monitor, probes, survey, watcher

    def answer(value):
        pickle.dump(value, sys.stdout.buffer)
        sys.stdout.buffer.flush()

    options = pickle.load(sys.stdin.buffer)
    monitor.RETRY_START_S = watcher.RETRY_S = watcher.UNWANTED_EVERY_S = probes.RETRY_UNSUPPORTED_S = 0.05
    monitor.MAX_SAMPLES = options.pop("max_samples", monitor.MAX_SAMPLES)
    if "settings" in options:
        served = Devices(host="node-1", now_ns=time.time_ns, **options)
    else:
        served = GpuMonitor(host="node-1", clock=time.time_ns, **options)
    answer(None)
    while sys.stdin.buffer.peek(1):
        method, args = pickle.load(sys.stdin.buffer)
        answer((survey if method == "survey" else getattr(served, method))(*args))


if __name__ == "__main__":
    serve()
