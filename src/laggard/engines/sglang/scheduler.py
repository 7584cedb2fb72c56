"""A rank's process. Each runs the same scheduler on the same requests, so only the first records the steps."""

import os
import zlib
from time import monotonic_ns
from typing import Any

from laggard.engines.common.hooks import find, require_plain
from laggard.engines.common.ranks import RankWatch
from laggard.engines.sglang.plugin import config, plugin, settings_of
from laggard.engines.sglang.steps import Steps
from laggard.records.engines import SCHEDULER, worker_name
from laggard.records.wire import FAMILY_ENV
from laggard.sdk import Step

MODULE = "sglang.srt.managers.scheduler"
BLOCKING_OPS = {
    "sgl_kernel": ("shm_allreduce", "shm_allgather", "shm_allgather_into_tensor", "shm_reduce_scatter_tensor")
}
_RUST_ENV = "SGLANG_RUST_SERVER"
_NO_REQUESTS = f"Not recording requests: SGLang's Rust server loads no plugin. Unset {_RUST_ENV}."


def install() -> None:
    hooked = ("run_event_loop", "run_batch", "process_batch_result")
    scheduler = find(MODULE, "Scheduler", *hooked)
    require_plain(scheduler, *hooked)
    plugin.wrap(scheduler, "run_event_loop", before=_Watch)


class _Watch:
    def __init__(self, scheduler: Any) -> None:
        width, stages = config("parallel.tp_size"), config("parallel.pp_size")
        # With data-parallel attention, the ranks of one model are divided among several schedulers.
        sharing = config("parallel.attn_dp_size")
        model = 0 if sharing > 1 else config("parallel.dp_rank") or 0
        group = model + config("parallel.attn_dp_rank")
        place = config("parallel.pp_rank") * width + config("parallel.tp_rank")
        number, leads = model * stages * width + place, place == config("parallel.attn_dp_rank") * width // sharing

        recorder = plugin.recorder(SCHEDULER if leads else worker_name(number))
        recorder.describe(model=config("serving.served_model_name"))
        device = "cpu" if scheduler.device == "cpu" else f"{scheduler.device}:{config('device.gpu_id')}"
        self._watch = RankWatch(recorder, number, device, width * stages == 1, BLOCKING_OPS)
        # No message tells the other ranks of a step, so each works out the scheduler's name and counts for itself.
        # Across hosts, only the seed is common to all of them and new at each start.
        life = os.environ.get(FAMILY_ENV) if config("parallel.nnodes") == 1 else scheduler.random_seed
        self._name, self._number = f"{zlib.crc32(f'{life} {group}'.encode()):08x}", 0
        self._steps = Steps(scheduler, recorder, self._name) if leads else None
        if leads:
            recorder.describe(settings=settings_of(scheduler), group=group)
        if leads and os.environ.get(_RUST_ENV, "").lower() in ("1", "true"):
            recorder.not_visible(_NO_REQUESTS)

        plugin.wrap(scheduler, "run_batch", before=self._launching)
        executed = self._steps.executed if self._steps else None
        plugin.wrap(scheduler, "process_batch_result", before=executed, after=self._processed)
        # Within these, the stream that runs the model is the current one, which CUDA events need.
        plugin.wrap(scheduler.model_worker, "forward_batch_generation", before=self._begin, after=self._end)
        plugin.wrap(scheduler.tp_worker, "forward_batch_embedding", before=self._begin, after=self._end)

    def _launching(self, batch: Any, *_: Any) -> None:
        self._number += 1
        if self._steps:
            self._steps.begin(batch, monotonic_ns())

    def _processed(self, step: Step | None, _value: None, batch: Any, result: Any, *_: Any) -> None:
        self._watch.rank.idle()
        if self._steps:
            self._steps.end(step, batch, result)

    def _begin(self, batch: Any, *_: Any) -> None:
        self._watch.begin((self._name, self._number) if batch is not None and batch.reqs else None)

    def _end(self, *_: Any) -> None:
        self._watch.rank.end()
