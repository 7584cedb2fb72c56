"""Who was in each step. Unless steps are mixed, one reads prompts or decodes, and the other requests sit it out."""

from time import monotonic_ns
from typing import Any

from laggard.engines.sglang.plugin import config, only_fills_the_cache, plugin
from laggard.engines.sglang.waiting import Waiting
from laggard.sdk import Recorder, Step

MAX_IN_FLIGHT = 64
MAX_UNTOLD = 4096  # Requests that left while no step was taken.
# Asking for the cache's usage costs half of a step's recording. While one batch decodes and nobody waits, it is asked
# again only after this share of the cache has been added.
KV_PRECISION = 0.001


class Steps:
    def __init__(self, scheduler: Any, recorder: Recorder, name: str) -> None:
        self._scheduler, self._recorder, self._steps = scheduler, recorder, recorder.scheduler()
        self._steps.name = name
        self._waiting = Waiting(scheduler, recorder, self._steps)
        self._in_flight: dict[int, Step] = {}  # By SGLang's number. With overlap, one begins before the last ends.
        self._retracted: list[str] = []
        self._released: list[str] = []
        self._leaving: list[Any] = []  # Released, but still in a step that was launched before.
        self._batch: list[Any] = []  # The last step's requests, until one of them leaves.
        self._requests: dict[str, Any] = {}  # The same by id.
        self._prefixes: dict[str, int] = {}  # Of the step that is beginning.
        self._kv_usage: float | None = None
        self._unread_tokens = 0  # Decoded since that was read.
        self._drafts = config("spec.speculative_num_draft_tokens") if config("spec.speculative_algorithm") else 0

        plugin.wrap(scheduler.request_retirer, "retract", before=self._retracting)
        for ending in ("release", "abort_retracted"):
            plugin.wrap(scheduler.request_retirer, ending, before=self._releasing)
        plugin.wrap(scheduler.pause_state, "pause", after=lambda *_: recorder.describe(paused=True))
        plugin.wrap(scheduler.pause_state, "resume", after=lambda *_: recorder.describe(paused=False))

    def begin(self, batch: Any, start_ns: int) -> None:
        scheduler, retracted, self._retracted = self._scheduler, self._retracted, []
        tokens = None
        try:
            tokens = self._tokens_in(batch) if self._recorder.on else None
        finally:  # The count must keep up with that of the other ranks.
            step = self._steps.begin(tokens or {}, self._describe, start_ns, also=self._prefixes)
            self._prefixes = {}
            if tokens is None:
                step.drop()
        if tokens is None:
            self._batch, self._requests = [], {}
            return
        if len(self._in_flight) >= MAX_IN_FLIGHT:
            self._in_flight.pop(next(iter(self._in_flight))).drop()
        self._in_flight[scheduler.forward_ct + 1] = step
        step.scheduled_ns, step.preempted, step.running = start_ns, retracted, len(tokens)
        if batch is not scheduler.running_batch:
            step.running += len(scheduler.running_batch.reqs)
        step.waiting, step.deferred, step.stopped_by, step.blocked = self._waiting.explain(retracted, start_ns)
        self._unread_tokens += len(tokens) * (self._drafts or 1)
        if step.waiting or self._unread_tokens >= KV_PRECISION * scheduler.max_total_num_tokens:
            self._kv_usage = None
        if self._kv_usage is None:
            self._kv_usage = round(scheduler.pool_stats_observer.get_pool_stats().get_max_pool_usage(), 4)
            self._unread_tokens = 0
        step.kv_usage = self._kv_usage

    def _tokens_in(self, batch: Any) -> dict[str, int]:
        if batch.reqs != self._batch:
            self._requests, self._batch = {request.rid: request for request in batch.reqs}, [*batch.reqs]
            self._kv_usage = None
        requests = self._requests
        tokens = dict.fromkeys(requests, self._drafts or 1)
        if batch.forward_mode.is_extend():  # Otherwise these lengths are left over from an earlier step.
            self._kv_usage = None
            prefills = len(requests) - len(batch.decoding_reqs or ())
            tokens.update(zip(requests, batch.extend_lens, strict=True))
            self._prefixes = dict(zip(requests, batch.prefix_lens[:prefills], strict=False))
        return tokens

    def _describe(self, engine_id: str, tokens: int) -> tuple[str, int, int, int]:
        if engine_id in self._prefixes:
            return engine_id, tokens, 0, self._prefixes[engine_id]
        # It does not yet hold the tokens of steps in flight, and the newest is this step's input.
        request = self._requests[engine_id]
        return engine_id, 0, tokens, request.seqlen + request.inflight_steps - 1

    def executed(self, batch: Any, result: Any, *_: Any) -> Step | None:
        if step := self._in_flight.pop(batch.forward_iter, None):
            step.executed_ns = monotonic_ns()
            # The output of a request that has left since the launch is thrown away, unless it went out early.
            if not getattr(result, "output_emitted", False):
                step.silent = [it.rid for it in batch.reqs if it.finished_reason or it.is_retracted]
            if batch.forward_mode.is_extend():
                unheard = (
                    it for it in batch.reqs if it is batch.chunked_req or only_fills_the_cache(it.sampling_params)
                )
                step.silent = [*{*step.silent, *(it.rid for it in unheard)}]
        return step

    def end(self, step: Step | None, batch: Any, result: Any) -> None:
        finished, self._released = self._released, []
        if self._leaving:
            finished += [it.rid for it in self._leaving if not it.inflight_steps]
            self._leaving = [it for it in self._leaving if it.inflight_steps][-MAX_UNTOLD:]
        if not step:
            return
        if self._scheduler.disaggregation_mode.name == "PREFILL":  # It is released only once its KV has been sent.
            finished += [it.rid for it in batch.reqs if it.rid not in step.silent]
        if self._drafts and batch.forward_mode.is_decode():
            step.drafted, step.accepted = (self._drafts - 1) * len(batch.reqs), result.num_correct_drafts
        step.finished = finished
        step.end()

    def _retracting(self, request: Any, *_: Any) -> None:
        if len(self._retracted) < MAX_UNTOLD:
            self._retracted.append(request.rid)

    def _releasing(self, request: Any, *_: Any) -> None:
        self._batch, self._requests = [], {}
        self._waiting.left(request)
        if request.inflight_steps:
            self._leaving.append(request)
        elif len(self._released) < MAX_UNTOLD:
            self._released.append(request.rid)
