"""Time in collectives on the CPU, taken in PyTorch's dispatcher.

A Python wrapper above the model would be traced into a compiled graph, where a clock call stops the engine from
starting, or be skipped by it. Every call, eager or compiled, passes through the dispatcher.
"""

import sys
from collections.abc import Callable
from time import monotonic_ns
from typing import Any

_OPS = ("shm_allreduce", "shm_all_gather", "shm_gather")


def all_in_shared_memory(world_size: int) -> bool:
    """Whether these ops are all the traffic between ranks. Over gloo, NCCL or a pipeline they are not."""
    try:
        group = sys.modules["vllm.distributed.parallel_state"].get_tp_group()
        backend = type(group.device_communicator.dist_module).__name__
        known = all(hasattr(sys.modules["torch"].ops._C, name) for name in _OPS)
        return known and group.world_size == world_size and backend == "_CPUSHMDistributed"
    except Exception:
        return False


class CollectiveTimer:
    def __init__(self, add: Callable[[int], None]) -> None:
        self._add = add
        self._torch = sys.modules["torch"]
        self._library: Any = None

    def switch(self, on: bool) -> None:
        """Call it between steps. While off, nothing stands in the ops' way."""
        if on and self._library is None:
            self._library = self._torch.library.Library("_C", "IMPL")
            for name in _OPS:
                # This key comes just before the kernel and is otherwise unused, so nothing is overridden.
                self._library.impl(name, self._timed(name), "BackendSelect", with_keyset=True)
        elif not on and self._library is not None:
            self._library._destroy()
            self._library = None

    def _timed(self, name: str) -> Callable[..., Any]:
        redispatch, add = getattr(self._torch.ops._C, name).default.redispatch, self._add
        this_key = self._torch._C.DispatchKey.BackendSelect

        def timed(keys: Any, *args: Any, **kwargs: Any) -> Any:
            start_ns = monotonic_ns()
            result = redispatch(keys.remove(this_key), *args, **kwargs)
            add(monotonic_ns() - start_ns)
            return result

        return timed
