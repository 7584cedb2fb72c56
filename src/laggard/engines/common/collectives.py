"""The time that a CPU rank is blocked in collectives, taken below the model.

A Python wrapper above the model would be traced into a compiled graph, where a clock call stops the engine from
starting, or be skipped by it. Eager or compiled, a rank blocks in one of three places, and all are timed here:
the engine's own ops, a compiled graph's `wait_tensor`, or `Work.wait` under an eager gloo call.
"""

import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from time import monotonic_ns
from typing import Any


class CollectiveTimer:
    def __init__(self, add: Callable[[int], None], own_ops: Mapping[str, Sequence[str]]) -> None:
        """`own_ops` are the names of the engine's own blocking ops, by namespace."""
        self._add = add
        self._blocking_ops = {**own_ops, "_c10d_functional": ("wait_tensor",)}
        self._torch = sys.modules["torch"]
        self._work = self._torch._C._distributed_c10d.Work
        self._plain_wait = vars(self._work)["wait"]
        self._libraries: list[Any] = []
        self._thread: int | None = None

    def switch(self, on: bool) -> None:
        """Call it between steps, from the model's thread. While off, nothing stands in a collective's way."""
        if on and not self._libraries:
            self._thread = threading.get_ident()
            self._work.wait = self._timed(self._work.wait)
            for namespace, names in self._blocking_ops.items():
                self._libraries.append(library := self._torch.library.Library(namespace, "IMPL"))
                for name in names:
                    if op := getattr(getattr(self._torch.ops, namespace), name, None):
                        # This key comes just before the kernel and is otherwise unused, so nothing is overridden.
                        library.impl(name, self._timed(self._below(op.default)), "BackendSelect", with_keyset=True)
        elif not on and self._libraries:
            self._work.wait = self._plain_wait
            while self._libraries:
                self._libraries.pop()._destroy()

    def _below(self, op: Any) -> Callable[..., Any]:
        this_key = self._torch._C.DispatchKey.BackendSelect
        return lambda keys, *args, **kwargs: op.redispatch(keys.remove(this_key), *args, **kwargs)

    def _timed(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            start_ns = monotonic_ns()
            result = call(*args, **kwargs)
            if threading.get_ident() == self._thread:
                self._add(monotonic_ns() - start_ns)
            return result

        return timed
