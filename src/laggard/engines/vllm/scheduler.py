"""The engine core: when requests reach the scheduler, and who was in each step."""

import os
from time import monotonic_ns
from typing import Any

from laggard.engines.common.hooks import find, require_plain
from laggard.engines.vllm.plugin import group_of, model_name, plugin, settings_of
from laggard.records.engines import SCHEDULER
from laggard.sdk import Step

# Set on the SchedulerOutput, which is pickled to the workers: a tuple of builtins, so any worker can load it.
STEP_TAG = "_laggard_step"
MAX_IN_FLIGHT = 64
_RUST_ENV = "VLLM_USE_RUST_FRONTEND"
_NO_REQUESTS = f"Not recording requests: vLLM's Rust front end loads no plugin. Unset {_RUST_ENV}."


def install() -> None:
    hooked = ("add_request", "schedule", "update_from_output")
    scheduler = find("vllm.v1.core.sched.scheduler", "Scheduler", "get_request_counts", *hooked)
    require_plain(scheduler, *hooked)
    hook(scheduler)


def hook(scheduler: Any) -> None:
    plugin.wrap(scheduler, "__init__", after=_created)
    plugin.wrap(scheduler, "add_request", after=_queued)
    plugin.wrap(scheduler, "schedule", before=_now, after=_scheduled)
    plugin.wrap(scheduler, "update_from_output", before=_now, after=_updated)


class _Watch:
    def __init__(self, scheduler: Any) -> None:
        config = getattr(scheduler, "vllm_config", None)
        self.recorder = plugin.recorder(SCHEDULER)
        self.recorder.describe(model=model_name(config), settings=settings_of(config), group=group_of(config))
        if os.environ.get(_RUST_ENV) == "1":
            self.recorder.not_visible(_NO_REQUESTS)
        self.steps = self.recorder.scheduler()
        self.in_flight: dict[int, Step] = {}  # With async scheduling a step begins before the last one ends.
        self._requests = scheduler.requests

    def describe(self, engine_id: str, tokens: int) -> tuple[str, int, int, int]:
        request = self._requests[engine_id]
        context = request.num_computed_tokens - tokens  # vLLM has already added this step.
        # All but the newest token is prefill, which also covers recomputing after a preemption.
        if context < request.num_prompt_tokens or context < request.num_tokens - 1:
            return engine_id, tokens, 0, context
        return engine_id, 0, tokens, context

    def unfinished_prefills(self) -> list[str]:
        """This step gives them no token."""
        get = self._requests.get
        return [name for name in self.steps.prefilling if (it := get(name)) and it.num_computed_tokens < it.num_tokens]


def _now(*_: Any) -> int:
    return monotonic_ns()


def _created(_value: None, _result: None, scheduler: Any, *_: Any) -> None:
    scheduler._laggard = None
    scheduler._laggard = _Watch(scheduler)


def _queued(_value: None, _result: None, scheduler: Any, request: Any, *_: Any) -> None:
    if watch := scheduler._laggard:
        watch.steps.queued(request.request_id)


def _scheduled(start_ns: int, output: Any, scheduler: Any, *_: Any) -> None:
    if not (watch := scheduler._laggard):
        return
    scheduled_ns = monotonic_ns()
    step = watch.steps.begin(output.num_scheduled_tokens, watch.describe, start_ns, output.finished_req_ids)
    if not watch.recorder.on:
        return
    setattr(output, STEP_TAG, (watch.steps.name, step.number))
    if len(watch.in_flight) >= MAX_IN_FLIGHT:
        for lost in watch.in_flight.values():
            lost.drop()
        watch.in_flight.clear()
    watch.in_flight[step.number] = step
    step.scheduled_ns, step.finished = scheduled_ns, output.finished_req_ids
    if watch.steps.prefilling:
        step.silent = watch.unfinished_prefills()
    step.preempted = getattr(output, "preempted_req_ids", None) or ()
    step.running, step.waiting = scheduler.get_request_counts()[:2]
    step.kv_usage = round(scheduler.kv_cache_manager.usage * 1e4) / 1e4  # A third of the cost of round(x, 4).


def _updated(executed_ns: int, by_client: Any, scheduler: Any, output: Any, *_: Any) -> None:
    tag = getattr(output, STEP_TAG, None)
    if tag and (step := scheduler._laggard.in_flight.pop(tag[1], None)):
        step.executed_ns = executed_ns
        # vLLM makes no output for a member that got no token, so counting them usually settles it.
        unheard = len(output.num_scheduled_tokens)
        for batch in by_client.values():
            unheard -= len(batch.outputs)
        if unheard != len(step.silent):
            step.silent, step.emitted = (), [each.request_id for batch in by_client.values() for each in batch.outputs]
        step.end()
