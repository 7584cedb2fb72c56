"""Why the scheduler left requests waiting: each one's own reason, and what stopped it from admitting the rest.

vLLM scans its waiting queues after it has served the running requests. It peeks at a head, and then admits it, skips
it or stops. The hooks here are on calls that only this scan makes, so a step in which nobody waits never meets them.
"""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

from laggard.engines.common.hooks import attribute
from laggard.engines.common.waits import MAX_WAITS, OpenWait, Waits, schema_hash
from laggard.engines.vllm.plugin import plugin
from laggard.records.rows import ADAPTER, GRAMMAR, KV_CACHE, OTHER, PAUSED, REMOTE_KV, SLOTS, TOKEN_BUDGET
from laggard.sdk import Recorder

_FOR_GRAMMAR = ("WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR", "WAITING_FOR_FSM")  # The second is its older name.
_READY = ("WAITING", "PREEMPTED")


class Waiting:
    def __init__(self, scheduler: Any, recorder: Recorder) -> None:
        self._scheduler, self._recorder = scheduler, recorder
        self.due = False  # `explain` or `forget` must follow this step, even if nobody is left waiting.
        self._waits = Waits(recorder)
        self._allocate: Any = None  # vLLM's own, while the scan's calls of it are watched.
        self._head: Any = None
        self._refused = ""
        self._skipped: deque[Iterable[Any]] = deque(maxlen=MAX_WAITS)  # The scan puts them back in a few groups.
        self._queues = [each for each in vars(scheduler).values() if hasattr(type(each), "peek_request")]
        for queue in self._queues:
            queue.peek_request = self._watched_peek(queue.peek_request)
            plugin.wrap(queue, "prepend_requests", after=lambda _, __, skipped, *___: self._skipped.append(skipped))

    def _watched_peek(self, peek: Callable[[], Any]) -> Callable[[], Any]:
        """Leaner than `Plugin.wrap`, since the scan may peek thousands of times."""

        def watched() -> Any:
            head = self._head = peek()
            if self._allocate is None:
                try:
                    cache, self.due = self._scheduler.kv_cache_manager, True
                    self._allocate, cache.allocate_slots = cache.allocate_slots, self._watched_allocate
                except Exception as error:
                    plugin.failed(error)
            return head

        return watched

    def _watched_allocate(self, *args: Any, **kwargs: Any) -> Any:
        blocks = self._allocate(*args, **kwargs)
        if blocks is None:
            self._refused = getattr(self._head, "request_id", "")
        elif kwargs.get("delay_cache_blocks"):  # A load of remote KV begins.
            self._skipped.append([self._head])
        return blocks

    def _end_scan(self) -> tuple[Any, str, set[Any]]:
        if self._allocate is not None:
            self._scheduler.kv_cache_manager.allocate_slots = self._allocate
        seen = self._head, self._refused, set[Any]().union(*self._skipped)
        self._allocate, self._head, self._refused, self.due = None, None, "", False
        self._skipped.clear()
        return seen

    def forget(self) -> None:
        self._end_scan()
        self._waits.open.clear()

    def arrived(self, request: Any, now_ns: int) -> None:
        """Its grammar is being compiled, also while the scan does not get as far as it."""
        steps_follow = self._recorder.on and pause_state(self._scheduler) == "UNPAUSED"  # One of them ends the wait.
        if steps_follow and request not in self._waits.open and self._reason(request, False, None) == GRAMMAR:
            self.due = True
            self._begin(request, GRAMMAR, now_ns)

    def explain(self, output: Any, running: int, waiting: int, now_ns: int) -> tuple[int | None, str, str]:
        """A step's `deferred`, `stopped_by` and `blocked`. It also tells the waits, up to `now_ns`."""
        try:
            head, refused, skipped = self._end_scan()
            if not waiting and not self._waits.open:
                return 0, "", ""
            if skipped or self._waits.open:
                self._follow(skipped, self._full_adapters(output), now_ns)
            deferred = min(waiting, len(skipped.union(self._waits.open)))
            if self._queues:
                return deferred, *(("", "") if waiting == deferred else self._limit(output, running, head, refused))
        except Exception as error:  # The step is still worth having.
            plugin.failed(error)
            self._waits.open.clear()
        return None, "", ""

    def end_all(self, now_ns: int) -> None:
        self._waits.end_all(now_ns)

    def _follow(self, skipped: set[Any], adapters: set[int] | None, now_ns: int) -> None:
        waits = self._waits.open
        for request, wait in list(waits.items()):
            kind = self._reason(request, request in skipped, adapters)
            if kind != wait.kind:
                self._waits.end(request, now_ns)
                if kind:
                    self._begin(request, kind, now_ns)
        self._waits.tell_so_far(now_ns)
        for request in skipped:
            if request in waits:
                continue
            if (kind := self._reason(request, True, adapters)) and not self._begin(request, kind, now_ns):
                break
        self.due = bool(waits)

    def _reason(self, request: Any, skipped: bool, adapters: set[int] | None) -> str:
        """vLLM changes a status only when the scan gets that far, so what the request waits for is looked at too."""
        status = request.status.name
        if status in _FOR_GRAMMAR:
            # Its `grammar` would wait for the compile, in some versions.
            grammar = getattr(request.structured_output_request, "_grammar", None)
            done = grammar.done() if isinstance(grammar, Future) else grammar is not None
            return GRAMMAR if skipped or not done else ""
        if status == "WAITING_FOR_REMOTE_KVS":
            return "" if request.request_id in self._scheduler.finished_recving_kv_req_ids else REMOTE_KV
        if status not in _READY:
            return OTHER if status.startswith("WAITING") else ""
        if adapters and request.lora_request and request.lora_request.lora_int_id not in adapters:
            return ADAPTER
        return OTHER if skipped else ""

    def _full_adapters(self, output: Any) -> set[int] | None:
        """Those of this step, if they leave room for no other."""
        if not (config := self._scheduler.lora_config):
            return None
        requests = self._scheduler.requests
        adapters = {its.lora_int_id for name in output.num_scheduled_tokens if (its := requests[name].lora_request)}
        return adapters if len(adapters) >= config.max_loras else None

    def _begin(self, request: Any, kind: str, now_ns: int) -> bool:
        subject = request.lora_request.lora_name if kind == ADAPTER else ""
        if kind == GRAMMAR:
            subject = schema_hash(attribute(request, "structured_output_request.structured_output_key"))
        return self._waits.begin(request, OpenWait(request.request_id, kind, subject, now_ns))

    def _limit(self, output: Any, running: int, head: Any, refused: str) -> tuple[str, str]:
        scheduler = self._scheduler
        if pause_state(scheduler) != "UNPAUSED":
            return PAUSED, ""
        if head is None and output.preempted_req_ids:  # After an eviction there is no scan.
            return KV_CACHE, min(output.preempted_req_ids)
        slots = getattr(scheduler, "max_num_active_reqs", scheduler.max_num_running_reqs)
        if running + scheduler.num_waiting_for_streaming_input >= slots:
            return SLOTS, ""
        config, used = scheduler.scheduler_config, output.total_num_scheduled_tokens
        for_drafts = attribute(scheduler, "vllm_config.speculative_config.max_num_new_slots_for_drafting") or 0
        inputs = config.max_num_batched_tokens - for_drafts * (len(output.num_scheduled_tokens) + 1)
        left = min(scheduler.max_num_scheduled_tokens, inputs) - used
        if refused and left > 0:
            return KV_CACHE, refused
        must_fit_whole = head is not None and not config.enable_chunked_prefill
        needed = head.num_tokens - head.num_computed_tokens if must_fit_whole else 1
        return TOKEN_BUDGET if left < max(needed, 1) else OTHER, ""


def pause_state(scheduler: Any) -> str:
    return str(attribute(scheduler, "pause_state.name") or "UNPAUSED")
