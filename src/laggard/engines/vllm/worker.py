"""A worker: its rank's part of each step."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

from laggard.engines.common.hooks import NotUnderstood, attribute, find, require_plain
from laggard.engines.common.ranks import Context, RankWatch, surround
from laggard.engines.vllm.legs import watch_transfers
from laggard.engines.vllm.plugin import group_of, model_name, plugin
from laggard.engines.vllm.scheduler import STEP_TAG
from laggard.records.engines import worker_name
from laggard.records.wire import SAMPLE_COLLECTIVES_ENV

BLOCKING_OPS = {"_C": ("shm_allreduce", "shm_all_gather", "shm_gather", "shm_send_tensor_list", "shm_recv_tensor_list")}
OWN_COMPILERS = (("vllm.utils.jit_monitor", "_MonitoredCuteCompile.__call__"),)


def install() -> None:
    # The worker's class depends on the platform, and is known only once the wrapper has made it.
    wrapper = find("vllm.v1.worker.worker_base", "WorkerWrapperBase", "init_device")
    require_plain(wrapper, "init_device")
    plugin.wrap(wrapper, "init_device", after=lambda _value, _result, wrapper, *_: hook(wrapper.worker))


def hook(worker: Any) -> None:
    if not callable(getattr(worker, "execute_model", None)):
        raise NotUnderstood("the worker has no execute_model")
    if "_laggard" not in vars(worker):
        watch = worker._laggard = _Watch(worker)
        plugin.wrap(worker, "execute_model", before=watch.begin, after=watch.executed)
        if watch.samples_apart:
            plugin.wrap(worker, "sample_tokens", after=watch.sampled)
        # The first rank is on its scheduler's host, and so on its clock.
        if worker.rank == 0 and hasattr(worker, "initialize_from_config"):
            plugin.wrap(worker, "initialize_from_config", after=lambda *_: watch_transfers(watch.recorder))


class _Watch:
    def __init__(self, worker: Any) -> None:
        config = getattr(worker, "vllm_config", None)
        size = attribute(config, "parallel_config.world_size") or 1
        groups = attribute(config, "parallel_config.data_parallel_size") or 1
        # Each data-parallel engine numbers its workers from 0.
        number = group_of(config) * size + worker.rank
        self.recorder = recorder = plugin.recorder(worker_name(number))
        recorder.describe(model=model_name(config))
        alone = size * groups == 1
        # A graph compiled to C++ whole may call its collectives without the dispatcher.
        all_cpp = (attribute(config, "compilation_config.inductor_compile_config") or {}).get("cpp_wrapper")
        self._watch = RankWatch(
            recorder, number, worker.device, alone, None if all_cpp else BLOCKING_OPS, OWN_COMPILERS
        )
        self._rank = self._watch.rank
        if os.environ.get(SAMPLE_COLLECTIVES_ENV) == "1" and str(worker.device).startswith("cuda") and not alone:
            group = sys.modules["vllm.distributed.parallel_state"].get_tp_group()
            sample_on_device(group, self._rank.sample_collective)
            sample_in_graphs(group, self._rank.sample_collective)
        # A pooling model is never asked to sample, although its earlier pipeline stages return None too.
        pools = attribute(config, "model_config.runner_type") == "pooling"
        self.samples_apart = callable(getattr(worker, "sample_tokens", None)) and not pools

    def begin(self, output: Any, *_: Any) -> None:
        # An empty step only clears finished requests.
        self._watch.begin(getattr(output, STEP_TAG, None) if output.num_scheduled_tokens else None)

    def executed(self, _value: None, result: Any, *_: Any) -> None:
        # None means that sample_tokens follows and belongs to this step.
        if result is not None or not self.samples_apart:
            self._rank.end()

    def sampled(self, *_: Any) -> None:
        self._rank.end()


def sample_on_device(group: Any, timed: Context) -> None:
    """For steps that replay no graph: the gathering of the logits, which no CUDA graph holds."""
    # Only behind a custom op is a method hidden from the compiler.
    if group.use_custom_op_call:
        surround(group, "_all_gather_out_place", timed)


def sample_in_graphs(group: Any, timed: Context) -> None:
    """The all-reduces, while a graph captures them. Launched one by one, they would show the hosts' pace."""
    capturing = sys.modules["torch"].cuda.is_current_stream_capturing
    within = threading.local()

    @contextmanager
    def outermost() -> Iterator[None]:
        within.one = True
        try:
            with timed():
                yield
        finally:
            within.one = False

    def if_captured() -> AbstractContextManager[None]:
        with suppress(Exception):  # The engine should meet a CUDA error in its own call.
            if capturing() and not getattr(within, "one", False):
                return outermost()
        return nullcontext()

    if group.use_custom_op_call:
        surround(group, "_all_reduce_out_place", if_captured)
        # Since Hopper, most are fused with a norm and call this directly. The group may call it too.
        surround(sys.modules.get("flashinfer.comm"), "allreduce_fusion", if_captured)
