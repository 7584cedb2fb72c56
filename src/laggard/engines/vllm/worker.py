"""A worker: its rank's part of each step."""

import os
import sys
from typing import Any

from laggard.engines.vllm.collectives import CollectiveTimer, sample_on_device
from laggard.engines.vllm.config import model_name, setting
from laggard.engines.vllm.hooks import NotUnderstood, find, require_plain, state, wrap
from laggard.engines.vllm.scheduler import STEP_TAG
from laggard.records.wire import SAMPLE_COLLECTIVES_ENV


def install() -> None:
    # The worker's class depends on the platform, and is known only once the wrapper has made it.
    wrapper = find("vllm.v1.worker.worker_base", "WorkerWrapperBase", "init_device")
    require_plain(wrapper, "init_device")
    wrap(wrapper, "init_device", after=lambda _value, _result, wrapper, *_: hook(wrapper.worker))


def hook(worker: Any) -> None:
    if not callable(getattr(worker, "execute_model", None)):
        raise NotUnderstood("the worker has no execute_model")
    if "_laggard" not in vars(worker):
        watch = worker._laggard = _Watch(worker)
        wrap(worker, "execute_model", before=watch.begin, after=watch.executed)
        if watch.samples_apart:
            wrap(worker, "sample_tokens", after=watch.sampled)


class _Watch:
    def __init__(self, worker: Any) -> None:
        config = getattr(worker, "vllm_config", None)
        size = setting(config, "parallel_config.world_size") or 1
        groups = setting(config, "parallel_config.data_parallel_size") or 1
        # Each data-parallel engine numbers its workers from 0.
        group = setting(config, "parallel_config.data_parallel_index") or 0
        number = group * size + worker.rank
        recorder = state.recorder(f"worker{number}")
        self._channel = recorder._channel
        self._channel.describe(model=model_name(config))
        alone = size * groups == 1
        # A graph compiled to C++ whole may call its collectives without the dispatcher.
        all_cpp = (setting(config, "compilation_config.inductor_compile_config") or {}).get("cpp_wrapper")
        timed = not alone and str(worker.device) == "cpu" and not all_cpp
        self._rank = recorder.rank(number, device=worker.device, times_collectives=alone or timed)
        self._collectives = CollectiveTimer(self._rank._add_collective) if timed else None
        if os.environ.get(SAMPLE_COLLECTIVES_ENV) == "1" and str(worker.device).startswith("cuda") and not alone:
            sample_on_device(
                sys.modules["vllm.distributed.parallel_state"].get_tp_group(), self._rank._sample_collective
            )
        self.samples_apart = callable(getattr(worker, "sample_tokens", None))

    def begin(self, output: Any, *_: Any) -> None:
        tag = getattr(output, STEP_TAG, None)
        if self._collectives:
            try:
                self._collectives.switch(self._channel.on)
            except Exception:
                self._collectives, self._rank._times_collectives = None, False
                raise
        if tag and output.num_scheduled_tokens:
            self._rank._begin(*tag)
        else:
            # The empty step that clears finished requests is the last chance to read events before an idle spell.
            self._rank._began = None
            self._rank._collect()

    def executed(self, _value: None, result: Any, *_: Any) -> None:
        # None means that sample_tokens follows and belongs to this step.
        if result is not None or not self.samples_apart:
            self._rank._end()

    def sampled(self, *_: Any) -> None:
        self._rank._end()
