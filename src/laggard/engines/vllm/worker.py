"""A worker: its rank's part of each step."""

import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from laggard.engines.common.collectives import CollectiveTimer
from laggard.engines.common.hooks import NotUnderstood, attribute, find, require_plain
from laggard.engines.vllm.plugin import group_of, model_name, plugin
from laggard.engines.vllm.scheduler import STEP_TAG
from laggard.records.engines import worker_name
from laggard.records.wire import SAMPLE_COLLECTIVES_ENV

BLOCKING_OPS = {"_C": ("shm_allreduce", "shm_all_gather", "shm_gather", "shm_send_tensor_list", "shm_recv_tensor_list")}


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


class _Watch:
    def __init__(self, worker: Any) -> None:
        config = getattr(worker, "vllm_config", None)
        size = attribute(config, "parallel_config.world_size") or 1
        groups = attribute(config, "parallel_config.data_parallel_size") or 1
        # Each data-parallel engine numbers its workers from 0.
        number = group_of(config) * size + worker.rank
        self._recorder = recorder = plugin.recorder(worker_name(number))
        recorder.describe(model=model_name(config))
        alone = size * groups == 1
        # A graph compiled to C++ whole may call its collectives without the dispatcher.
        all_cpp = (attribute(config, "compilation_config.inductor_compile_config") or {}).get("cpp_wrapper")
        timed = not alone and str(worker.device) == "cpu" and not all_cpp
        self._rank = recorder.rank(number, device=worker.device, times_collectives=alone or timed)
        self._collectives = CollectiveTimer(self._rank.add_collective, BLOCKING_OPS) if timed else None
        if os.environ.get(SAMPLE_COLLECTIVES_ENV) == "1" and str(worker.device).startswith("cuda") and not alone:
            sample_on_device(
                sys.modules["vllm.distributed.parallel_state"].get_tp_group(), self._rank.sample_collective
            )
        self.samples_apart = callable(getattr(worker, "sample_tokens", None))

    def begin(self, output: Any, *_: Any) -> None:
        tag = getattr(output, STEP_TAG, None)
        if self._collectives:
            try:
                self._collectives.switch(self._recorder.on)
            except Exception:
                self._collectives = None
                self._rank.stop_timing_collectives()
                raise
        if tag and output.num_scheduled_tokens:
            self._rank.begin(*tag)
        else:
            self._rank.idle()  # The empty step that clears finished requests.

    def executed(self, _value: None, result: Any, *_: Any) -> None:
        # None means that sample_tokens follows and belongs to this step.
        if result is not None or not self.samples_apart:
            self._rank.end()

    def sampled(self, *_: Any) -> None:
        self._rank.end()


def sample_on_device(group: Any, timed: Callable[[], AbstractContextManager[None]]) -> None:
    """On a GPU, times the gathering of the logits: the one collective of every step that no CUDA graph holds."""
    # Only behind a custom op is the method hidden from the compiler.
    if group.use_custom_op_call:
        gather = group._all_gather_out_place

        def timed_gather(*args: Any, **kwargs: Any) -> Any:
            with timed():
                return gather(*args, **kwargs)

        group._all_gather_out_place = timed_gather
