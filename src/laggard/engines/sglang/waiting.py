"""Why requests wait. SGLang keeps each in one list, and the kind of that list says what it waits for."""

from time import monotonic_ns
from typing import Any

from laggard.engines.common.hooks import attribute, find
from laggard.engines.common.waits import OpenWait, Waits, schema_hash
from laggard.engines.sglang.plugin import config, plugin
from laggard.records.rows import ADAPTER, BLOCKS, GRAMMAR, KV_CACHE, OTHER, REMOTE_KV, SLOTS, TOKEN_BUDGET
from laggard.sdk import Recorder, Scheduler

# By the kind of list: the kind of wait and its subject. A leg's KV moves only once the decode engine has room for it.
_OWN_WAITS = {
    "GRAMMAR": (GRAMMAR, ""),
    "PD_BOOTSTRAP": (REMOTE_KV, BLOCKS),
    "PD_PREALLOC": (REMOTE_KV, BLOCKS),
    "PD_RECEIVING": (REMOTE_KV, ""),
}


class Waiting:
    def __init__(self, scheduler: Any, recorder: Recorder, steps: Scheduler) -> None:
        self._scheduler, self._recorder, self._steps = scheduler, recorder, steps
        self._waits = Waits(recorder)
        self._limit = ""  # What the last admission ran into.
        self._skipped: set[Any] = set()  # For their adapters, in the admission that is going on, and in the one before.
        self._skipped_before: set[Any] = set()
        lists = find("sglang.srt.managers.scheduler_components.request_list", "ReqList", "_adopt")
        plugin.wrap(lists, "_adopt", before=self._moving)
        plugin.wrap(scheduler, "get_new_batch_prefill", after=self._admitted)
        plugin.wrap(scheduler, "can_schedule_lora_req", after=self._adapter_checked)
        # While every request waits for something of its own, there are no steps.
        plugin.wrap(scheduler, "on_idle", before=lambda: self._waits.tell_so_far(monotonic_ns()))

    def left(self, request: Any) -> None:
        """It has left the list that it was in."""
        self._waits.end(request, monotonic_ns())
        self._skipped.discard(request)
        self._skipped_before.discard(request)

    def explain(self, retracted: list[str], now_ns: int) -> tuple[int, int, str, str]:
        """A step's `waiting`, `deferred`, `stopped_by` and `blocked`. It also tells the waits, up to `now_ns`."""
        scheduler, deferred = self._scheduler, len(self._waits.open)
        self._waits.tell_so_far(now_ns)
        if (ready := len(scheduler.waiting_queue) - len(self._skipped_before)) <= 0:
            return deferred, deferred, "", ""
        if retracted:
            return ready + deferred, deferred, KV_CACHE, min(retracted)
        # A decode engine admits requests in its own way, which only a lack of slots stops.
        limit = SLOTS if scheduler.disaggregation_mode.name == "DECODE" else self._limit or OTHER
        return ready + deferred, deferred, limit, scheduler.waiting_queue[0].rid if limit == KV_CACHE else ""

    def _moving(self, into: Any, requests: list[Any], *_: Any) -> None:
        kind = into.kind.name
        for request in requests:
            self.left(request)
            if not hasattr(request, "_laggard"):
                request._laggard = True
                self._steps.queued(request.rid)
            if kind in _OWN_WAITS and self._recorder.on:
                own, subject = _OWN_WAITS[kind]
                subject = schema_hash(request.grammar_key) if own == GRAMMAR else subject
                self._waits.begin(request, OpenWait(request.rid, own, subject, monotonic_ns()))

    def _adapter_checked(self, _value: None, fits: bool, request: Any, *_: Any) -> None:
        if not fits:
            self._skipped.add(request)
            if request not in self._waits.open and self._recorder.on:
                adapters = self._scheduler.tp_worker.model_runner.lora_manager.lora_refs
                name = attribute(adapters.get(request.lora_id), "lora_name") or ""
                self._waits.begin(request, OpenWait(request.rid, ADAPTER, name, monotonic_ns()))

    def _admitted(self, _value: None, plan: Any, *_: Any) -> None:
        if self._skipped or self._skipped_before:
            for request in self._skipped_before - self._skipped:
                self.left(request)
            self._skipped_before, self._skipped = self._skipped, set()
        self._limit = self._limit_of(plan.batch_to_run, plan.running_batch) if self._scheduler.waiting_queue else ""

    def _limit_of(self, batch: Any, running: Any) -> str:
        scheduler = self._scheduler
        admitted = len(running.reqs) + (len(batch.reqs) if batch else 0)
        if scheduler.get_num_allocatable_reqs(admitted, running_batch=running) <= 0:
            return SLOTS
        # Once the batch counts as full, SGLang tries no admission until a request leaves.
        if scheduler.prefill_admission_no_token or running.batch_is_full:
            return KV_CACHE
        budget = min(scheduler.max_prefill_tokens, scheduler.chunked_prefill_size or scheduler.max_prefill_tokens)
        if batch and (batch.chunked_req or batch.extend_num_tokens + config("schedule.page_size") > budget):
            return TOKEN_BUDGET
        return OTHER
