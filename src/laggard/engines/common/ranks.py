"""A rank's part of each step, with its collectives and the kernels that it compiles."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from laggard.engines.common.collectives import CollectiveTimer
from laggard.engines.common.hooks import attribute
from laggard.sdk import Recorder

# By module: calls that only a miss in the compiler's cache reaches. Triton's own hook for a compile's start is left
# alone: once that is set, Triton serialises the kernel's constants, which raises for some.
COMPILERS = (
    ("triton.runtime.jit", "JITFunction._do_compile"),
    ("triton.runtime.build", "_build"),  # A kernel's launcher, in C.
    ("triton.runtime.autotuner", "Autotuner._bench"),
    ("tilelang.jit", "JITImpl.compile"),
    ("tilelang.jit.kernel", "JITKernel.__init__"),
)
Context = Callable[[], AbstractContextManager[None]]


class RankWatch:
    def __init__(
        self,
        recorder: Recorder,
        number: int,
        device: Any,
        alone: bool,
        blocking_ops: Mapping[str, Sequence[str]] | None,
        own_compilers: Sequence[tuple[str, str]] = (),
    ) -> None:
        """`blocking_ops` are the engine's own collectives on a CPU. None means that some cannot be timed."""
        self._recorder, self._compilers = recorder, (*COMPILERS, *own_compilers)
        timed = not alone and str(device) == "cpu" and blocking_ops is not None
        self.rank = recorder.rank(number, device=device, times_collectives=alone or timed)
        self._collectives = CollectiveTimer(self.rank.add_collective, blocking_ops or {}) if timed else None

    def begin(self, step: tuple[str, int] | None) -> None:
        """Takes the scheduler's name and the step's number, or None for a step without work."""
        if self._collectives:
            try:
                self._collectives.switch(self._recorder.on)
            except Exception:
                self._collectives = None
                self.rank.stop_timing_collectives()
                raise
        if not step:
            self.rank.idle()
            return
        self.rank.begin(*step)
        if self._compilers:  # By the first step they are imported, and the engine's own hooks on them are in place.
            compilers, self._compilers = self._compilers, ()
            for module, path in compilers:
                surround(sys.modules.get(module), path, self.rank.compiling)


def surround(root: Any, path: str, context: Context) -> None:
    """Does nothing if there is no such function."""
    parent, _, name = path.rpartition(".")
    owner = attribute(root, parent) if parent else root
    if owner is not None and callable(original := attribute(root, path)):  # None has an __init__ too.

        @functools.wraps(original)
        def surrounded(*args: Any, **kwargs: Any) -> Any:
            with context():
                return original(*args, **kwargs)

        setattr(owner, name, surrounded)
