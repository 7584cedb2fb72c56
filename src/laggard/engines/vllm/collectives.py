"""The time that a CPU rank is blocked in collectives, taken below the model.

A Python wrapper above the model would be traced into a compiled graph, where a clock call stops the engine from
starting, or be skipped by it. Eager or compiled, a rank blocks in one of three places, and all are timed here:
vLLM's shared-memory ops, a compiled graph's `wait_tensor`, or `Work.wait` under an eager gloo call.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from time import monotonic_ns
from typing import Any

_BLOCKING_OPS = {
    "_C": ("shm_allreduce", "shm_all_gather", "shm_gather", "shm_send_tensor_list", "shm_recv_tensor_list"),
    "_c10d_functional": ("wait_tensor",),
}


class CollectiveTimer:
    def __init__(self, add: Callable[[int], None]) -> None:
        self._add = add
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
            for namespace, names in _BLOCKING_OPS.items():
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


def sample_on_device(group: Any, timed: Callable[[], AbstractContextManager[None]]) -> None:
    """On a GPU, times the gathering of the logits: the one collective of every step that no CUDA graph holds."""
    # Only behind a custom op is the method hidden from the compiler.
    if group.use_custom_op_call:
        gather = group._all_gather_out_place

        def timed_gather(*args: Any, **kwargs: Any) -> Any:
            with timed():
                return gather(*args, **kwargs)

        group._all_gather_out_place = timed_gather
