"""The engine core: when requests reach the scheduler, and who was in each step."""

import os
from time import monotonic_ns
from typing import Any

from laggard.engines.common.hooks import find, require_plain
from laggard.engines.vllm.plugin import group_of, model_name, plugin, settings_of
from laggard.engines.vllm.waiting import Waiting, pause_state
from laggard.records.engines import SCHEDULER
from laggard.sdk import Step

# Set on the SchedulerOutput, which is pickled to the workers: a tuple of builtins, so any worker can load it.
STEP_TAG = "_laggard_step"
MAX_IN_FLIGHT = 64
MAX_POLLING_NS = 500_000_000  # Empty steps that follow each other are told as one, of up to this length.
_RUST_ENV = "VLLM_USE_RUST_FRONTEND"
_NO_REQUESTS = f"Not recording requests: vLLM's Rust front end loads no plugin. Unset {_RUST_ENV}."
_Queue = tuple[int | None, int | None, int | None, str, str]  # Running, waiting, deferred, stopped by, blocked.


def install() -> None:
    hooked = ("add_request", "schedule", "update_from_output")
    scheduler = find("vllm.v1.core.sched.scheduler", "Scheduler", "get_request_counts", *hooked)
    require_plain(scheduler, *hooked)
    hook(scheduler)


def hook(scheduler: Any) -> None:
    plugin.wrap(scheduler, "__init__", after=_created)
    plugin.wrap_timed(scheduler, "add_request", _queued)
    plugin.wrap_timed(scheduler, "schedule", _scheduled)
    plugin.wrap_timed(scheduler, "update_from_output", _updated)
    if hasattr(scheduler, "set_pause_state"):
        plugin.wrap(scheduler, "set_pause_state", after=_pause_changed)


class _Watch:
    def __init__(self, scheduler: Any) -> None:
        config = getattr(scheduler, "vllm_config", None)
        self.recorder = plugin.recorder(SCHEDULER)
        self.recorder.describe(model=model_name(config), settings=settings_of(config), group=group_of(config))
        if os.environ.get(_RUST_ENV) == "1":
            self.recorder.not_visible(_NO_REQUESTS)
        self.steps = self.recorder.scheduler()
        self.in_flight: dict[int, Step] = {}  # With async scheduling a step begins before the last one ends.
        self.waiting = Waiting(scheduler, self.recorder)
        self.empty: Step | None = None  # The last step that was recorded, if it had no members.
        self._worked = 0  # The number of the step before those empty ones.
        self._polling: tuple[int, int] | None = None  # The start and end of the empty steps since, not yet told.
        self._requests = scheduler.requests
        self.pausing = False
        self.silent: list[str] = []  # The unfinished prefills of the step that is beginning, which get no token.

    def describe(self, engine_id: str, tokens: int) -> tuple[str, int, int, int]:
        """A prefill is described at each of its steps, so this also finds the silent ones."""
        request = self._requests[engine_id]
        computed, length = request.num_computed_tokens, request.num_tokens  # vLLM has already added this step.
        context = computed - tokens
        # All but the newest token is prefill, which also covers recomputing after a preemption.
        if context < request.num_prompt_tokens or context < length - 1:
            if computed < length:
                self.silent.append(engine_id)
            return engine_id, tokens, 0, context
        return engine_id, 0, tokens, context

    def note_pause(self, scheduler: Any) -> None:
        """A pause that lets the running requests finish begins when they have."""
        state = pause_state(scheduler)
        paused = state == "PAUSED_ALL" or (state != "UNPAUSED" and not scheduler.get_request_counts()[0])
        self.pausing = state != "UNPAUSED" and not paused
        self.recorder.describe(paused=paused)
        if paused:
            self.waiting.end_all(monotonic_ns())

    def only_polls(self, output: Any, queue: _Queue, start_ns: int, end_ns: int) -> bool:
        """While a connector or a grammar is awaited, vLLM takes an empty step each millisecond. Those get no number."""
        if not self.empty or output.num_scheduled_tokens or output.finished_req_ids or self._worked in self.in_flight:
            return False
        if queue != _queue_of(self.empty) or output.preempted_req_ids:
            return False
        if self.empty.running or self.empty.waiting:
            self._polling = self._polling[0] if self._polling else start_ns, end_ns
            if end_ns - self._polling[0] >= MAX_POLLING_NS:
                self.tell_polling()
        return True

    def tell_polling(self) -> None:
        """Records the empty steps as one. Otherwise their time would seem to be part of the next step."""
        polling, self._polling = self._polling, None
        if polling and self.empty and not self.in_flight:
            step = self.steps.begin({}, self.describe, polling[0])
            step.running, step.waiting, step.deferred, step.stopped_by, step.blocked = _queue_of(self.empty)
            step.kv_usage, step.end_ns = self.empty.kv_usage, polling[1]
            step.end()

    def note_empty(self, step: Step | None) -> None:
        if step and not self.empty:
            self._worked = step.number - 1
        self.empty, self._polling = step, None


def _queue_of(step: Step) -> _Queue:
    return step.running, step.waiting, step.deferred, step.stopped_by, step.blocked


def _created(_value: None, _result: None, scheduler: Any, *_: Any) -> None:
    scheduler._laggard = None
    scheduler._laggard = _Watch(scheduler)


def _queued(start_ns: int, _result: None, args: tuple[Any, ...]) -> None:
    if watch := args[0]._laggard:
        request = args[1]
        watch.steps.queued(request.request_id)
        if getattr(request, "structured_output_request", None):
            watch.waiting.arrived(request, start_ns)


def _pause_changed(_value: None, _result: None, scheduler: Any, *_: Any) -> None:
    if watch := scheduler._laggard:
        watch.note_pause(scheduler)


def _scheduled(start_ns: int, output: Any, args: tuple[Any, ...]) -> None:
    scheduler = args[0]
    if not (watch := scheduler._laggard):
        return
    scheduled_ns, tokens = monotonic_ns(), output.num_scheduled_tokens
    if watch.pausing:
        watch.note_pause(scheduler)
    if not watch.recorder.on:
        watch.waiting.forget()
        watch.note_empty(None)
        watch.steps.begin(tokens, watch.describe, start_ns)
        return
    running, waiting = scheduler.get_request_counts()
    why = watch.waiting.explain(output, running, waiting, start_ns) if waiting or watch.waiting.due else (0, "", "")
    if watch.empty:
        if watch.only_polls(output, (running, waiting, *why), start_ns, scheduled_ns):
            return
        watch.tell_polling()
    step = watch.steps.begin(tokens, watch.describe, start_ns, output.finished_req_ids)
    if watch.silent:
        step.silent, watch.silent = watch.silent, []
    if watch.empty or not tokens:
        watch.note_empty(None if tokens else step)
    setattr(output, STEP_TAG, (watch.steps.name, step.number))
    if len(watch.in_flight) >= MAX_IN_FLIGHT:
        for lost in watch.in_flight.values():
            lost.drop()
        watch.in_flight.clear()
    watch.in_flight[step.number] = step
    step.scheduled_ns, step.finished = scheduled_ns, output.finished_req_ids
    step.preempted, step.running, step.waiting = output.preempted_req_ids, running, waiting
    step.deferred, step.stopped_by, step.blocked = why
    step.kv_usage = (scheduler.kv_cache_manager.usage * 1e4 + 0.5) // 1 / 1e4  # Far cheaper than round(x, 4).


def _updated(executed_ns: int, by_client: Any, args: tuple[Any, ...]) -> None:
    scheduler, output = args[0], args[1]
    tag = getattr(output, STEP_TAG, None)
    if tag and (step := scheduler._laggard.in_flight.pop(tag[1], None)):
        step.executed_ns = executed_ns
        # vLLM makes no output for a member that got no token, so counting them usually settles it.
        unheard = len(output.num_scheduled_tokens)
        for batch in by_client.values():
            unheard -= len(batch.outputs)
        if unheard != len(step.silent):
            step.silent, step.emitted = (), [each.request_id for batch in by_client.values() for each in batch.outputs]
        if drafts := getattr(output, "scheduled_spec_decode_tokens", None):
            sampled = args[2].sampled_token_ids or []  # Each member's first token is no draft.
            step.drafted = sum(map(len, drafts.values()))
            step.accepted = sum(map(len, sampled)) - len(sampled) + sampled.count([])
        step.end()
