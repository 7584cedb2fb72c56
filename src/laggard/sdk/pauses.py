"""Times when a process stood still."""

import contextvars
import gc
import sys
from threading import get_ident
from time import monotonic_ns
from typing import Any

from laggard.records import wire
from laggard.sdk.channel import MAX_DETAIL, Channel

MIN_GC_NS = 1_000_000  # Young collections come by the hundred a second and take microseconds.
LOOP_TICK_NS = 10_000_000
MIN_LOOP_LAG_NS = 20_000_000


class GcWatch:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._start_ns = 0
        self._now = monotonic_ns  # The interpreter may collect once more after it has cleared this module.
        gc.callbacks.append(self._on_gc)

    def stop(self) -> None:
        if self._on_gc in gc.callbacks:
            gc.callbacks.remove(self._on_gc)

    def _on_gc(self, phase: str, _info: dict[str, int]) -> None:
        now = self._now()
        if phase == "start":
            self._start_ns = now
        elif self._start_ns and now - self._start_ns >= MIN_GC_NS and self._channel.on:
            self._channel.put(wire.Paused("gc", self._start_ns, now), MAX_DETAIL)


class CompileWatch:
    """Compiles on the thread that runs the model. One within another, as Triton's within dynamo's, is part of it."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._thread: int | None = None
        self._start_ns = self._depth = 0
        self.has_dynamo = False

    def watch(self) -> None:
        """Call it at a step. Not sooner, because warm-up may reset dynamo, which forgets its callbacks."""
        self._thread = get_ident()
        if dynamo := sys.modules.get("torch._dynamo.callback"):
            self.has_dynamo = True
            dynamo.on_compile_start(self.started)
            dynamo.on_compile_end(self.ended)

    def started(self, *_: object) -> None:
        if get_ident() == self._thread:
            self._depth += 1
            if self._depth == 1:
                self._start_ns = monotonic_ns()

    def ended(self, *_: object) -> None:
        if get_ident() == self._thread and self._depth:
            self._depth -= 1
            if not self._depth and self._channel.on:
                self._channel.put(wire.Paused("compile", self._start_ns, monotonic_ns()), MAX_DETAIL)


class LoopWatch:
    """A timer that should fire every 10 ms. When it is late, the loop was blocked."""

    def __init__(self, channel: Channel, loop: Any) -> None:
        self._channel, self._loop = channel, loop
        # An empty context, or the timer would keep alive the request that started it.
        self._context = contextvars.Context()
        self._tick(None)

    def _tick(self, due_ns: int | None) -> None:
        now, on = monotonic_ns(), self._channel.on
        if on and due_ns is not None and now - due_ns >= MIN_LOOP_LAG_NS:
            self._channel.put(wire.Paused("loop_lag", due_ns, now), MAX_DETAIL)
        wait_ns = LOOP_TICK_NS if on else 50 * LOOP_TICK_NS
        self._loop.call_later(wait_ns / 1e9, self._tick, now + wait_ns, context=self._context)
