"""One rank's part of each step."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic_ns, thread_time_ns
from typing import Any

from laggard.records import wire
from laggard.sdk.channel import MAX_DETAIL, Channel
from laggard.sdk.cuda import CollectiveSampler, CudaTimer
from laggard.sdk.labels import label
from laggard.sdk.pauses import CompileWatch

_STEP_NS = wire.RankStepped._fields.index("step_ns")


class Rank:
    """Made by `Recorder.rank`. Use it from the thread that runs the model."""

    def __init__(self, channel: Channel, rank: int, device: Any, times_collectives: bool) -> None:
        self._channel, self._rank = channel, rank
        self._on_cpu = False
        self._timer: CudaTimer | None = None
        self._sampler: CollectiveSampler | None = None
        self._compiles = CompileWatch(channel)
        self._began: tuple[str, int, int, int] | None = None  # Scheduler, step, start and the thread's CPU time.
        self._collective_ns = self._collectives = 0
        try:
            self._use(label(device))
        except Exception as error:
            channel.failed(error)
        # On a device the host sees a collective's launch, not its time.
        self._times_collectives = times_collectives and self._on_cpu

    def _use(self, device: str) -> None:
        self._channel.describe(rank=self._rank, device=device)
        self._on_cpu = device == "cpu"
        if device.startswith("cuda"):
            cuda = sys.modules["torch"].cuda
            self._timer = CudaTimer(cuda)
            self._sampler = CollectiveSampler(cuda, self._timer, self._give_up_on_samples)
            if uuid := str(getattr(cuda.get_device_properties(device), "uuid", "")):
                self._channel.describe(gpu=uuid if uuid.startswith(("GPU-", "MIG-")) else f"GPU-{uuid}")
        elif not self._on_cpu:
            self._channel.note_not_visible(f"Step times on {device} devices: only CPU and CUDA are timed.")

    @contextmanager
    def step(self, number: int) -> Iterator[None]:
        """Wraps this rank's work for the step that the scheduler gave this `Step.number`."""
        self.begin("", number)
        try:
            yield
        finally:
            self.end()

    @contextmanager
    def collective(self) -> Iterator[None]:
        """Wraps one blocking collective. It counts only on a rank made with `times_collectives=True`."""
        start_ns = monotonic_ns()
        try:
            yield
        finally:
            self.add_collective(monotonic_ns() - start_ns)

    def add_collective(self, ns: int) -> None:
        """As `collective`, for one that the caller has timed."""
        try:
            self._collective_ns += ns
            self._collectives += 1
        except Exception as error:
            self._channel.failed(error)

    def stop_timing_collectives(self) -> None:
        """Takes back `times_collectives`, so that their time is unknown rather than too short."""
        self._times_collectives = False

    @contextmanager
    def sample_collective(self) -> Iterator[None]:
        """Times one collective a step on the GPU. Wrap those that a CUDA graph captures too: it times the second."""
        after = self._sampler.before_collective() if self._sampler else None
        yield
        if after:
            after()

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Wraps the compiling of a kernel. `torch.compile` is seen without it."""
        self._compiles.started()
        try:
            yield
        finally:
            self._compiles.ended()

    def begin(self, scheduler: str, number: int) -> None:
        """With `end`, in place of `step`. It takes the `Scheduler.name` and the `Step.number`."""
        self._began = None
        if not self._channel.on:
            return
        if self._timer:
            self._collect()
        try:
            if not self._compiles.has_dynamo:
                self._compiles.watch()
            self._collective_ns = self._collectives = 0
            self._began = scheduler, number, monotonic_ns(), thread_time_ns()
            if self._timer and self._sampler:
                self._timer.begin()
                self._sampler.begin()
        except Exception as error:
            self._give_up_on_gpu(error)

    def end(self) -> None:
        began, self._began = self._began, None
        if began is None:
            return
        try:
            scheduler, number, start_ns, cpu_ns = began
            end_ns = monotonic_ns()
            whole = self._times_collectives
            fields = (
                scheduler,
                number,
                self._rank,
                start_ns,
                end_ns,
                end_ns - start_ns if self._on_cpu else None,
                self._collective_ns if whole else None,
                self._collectives if whole else None,
                thread_time_ns() - cpu_ns,
            )
            if self._timer and self._sampler:
                self._timer.end((fields, self._sampler.end()))
            else:
                self._channel.put_pair(("rank", fields), MAX_DETAIL)
        except Exception as error:
            self._give_up_on_gpu(error)
        if self._timer:
            self._collect()

    def idle(self) -> None:
        """A step without work. It is the last chance to read CUDA events before an idle spell."""
        self._began = None
        self._collect()

    def _collect(self) -> None:
        if not (self._timer and self._sampler):
            return
        try:
            for (fields, sample), step_ns in self._timer.collect():
                timed = (*fields[:_STEP_NS], step_ns, *fields[_STEP_NS + 1 :], self._sampler.read(sample))
                self._channel.put_pair(("rank", timed), MAX_DETAIL)
        except Exception as error:
            self._give_up_on_gpu(error)

    def _give_up_on_samples(self, error: Exception) -> None:
        self._channel.failed(error)
        self._channel.note_not_visible(f"Collectives of rank {self._rank}: a CUDA event failed, so sampling stopped.")

    def _give_up_on_gpu(self, error: Exception) -> None:
        """CUDA errors stick, and the engine should meet them in its own calls."""
        self._channel.failed(error)
        if self._timer:
            self._timer = None
            self._channel.note_not_visible(f"Step times of rank {self._rank}: a CUDA event failed, so timing stopped.")
