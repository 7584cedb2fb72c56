"""Stands in for vLLM's executor, its workers and their GPUs. A worker only launches; its GPU finishes later."""

import random
from collections.abc import Callable
from concurrent.futures import Future
from types import SimpleNamespace

import torch
from vllm.v1.outputs import ModelRunnerOutput

from lab.sim.cost import Batch, Cost
from lab.sim.plan import Call, Change, Plan, Run
from lab.sim.processes import Process
from laggard.engines.vllm import worker as worker_hooks

TOKEN, STOP_TOKEN = 7, 2
MESSAGE_S = 1e-4  # From one process to another.
SAMPLER_LAUNCH_S = 1.5e-4
_UNCHANGED = Change()


class Event:
    """As `torch.cuda.Event`: the GPU passes it once all that was launched before it is done."""

    def __init__(self, **_: bool) -> None:
        self._passed = float("inf")

    def record(self, *_: object) -> None:
        self._passed = max(Process.current.now, Process.current.worker.busy_until)

    def query(self) -> bool:
        return Process.current.now >= self._passed

    def elapsed_time(self, end: "Event") -> float:
        return (end._passed - self._passed) * 1e3


def take_over_cuda() -> None:
    torch.cuda.Event = Event
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.get_device_properties = lambda device: SimpleNamespace(uuid=f"{device[5:]:0>8}-simulated")


class Worker:
    """The executor says when each call returns, and when its kernels end, since the ranks wait for each other."""

    def __init__(self, config: object, rank: int, gpu: int, process: Process) -> None:
        self.vllm_config, self.rank, self.device, self.process = config, rank, f"cuda:{gpu}", process
        self.busy_until = process.now
        self._ends = process.now, process.now
        process.worker = self
        with process:
            worker_hooks.hook(self)

    def call(self, method: str, argument: object, start: float, launched: float, done: float) -> None:
        self._ends = launched, done
        self.process.wait_until(start)
        with self.process:
            getattr(self, method)(argument)

    def execute_model(self, _output: object) -> None:
        self.process.now, self.busy_until = self._ends

    sample_tokens = execute_model


class _Later(Future):
    def __init__(self, ready: float, output: ModelRunnerOutput) -> None:
        self._ready, self._output = ready, output

    def result(self, timeout: float | None = None) -> ModelRunnerOutput:
        Process.current.wait_until(self._ready)
        return self._output


class Executor:
    def __init__(
        self, plan: Plan, workers: list[Worker], call_of: Callable[[str], Call], run: Run, rng: random.Random
    ) -> None:
        self.scheduler = None  # vLLM makes it after the workers.
        self._plan, self._workers, self._call_of, self._run, self._rng = plan, workers, call_of, run, rng
        self._stages = [workers[first : first + plan.width] for first in range(0, len(workers), plan.width)]
        self._cost = Cost(plan, rng)
        self._message_s = 0 if plan.in_process else MESSAGE_S
        self._sampled_at: dict[str, float] = {}  # When each request's latest token exists.

    def execute_model(self, scheduled, non_block: bool) -> Future:
        sent, tokens = Process.current.now + self._message_s, scheduled.num_scheduled_tokens
        requests = [self.scheduler.requests[name] for name in tokens]
        sampled = [self._tokens_of(request, scheduled, sent) for request in requests]
        self._output = ModelRunnerOutput(list(tokens), {name: index for index, name in enumerate(tokens)}, sampled)
        self._sampling = [request for request in requests if not request.is_prefill_chunk]
        if connector := self.scheduler.connector:
            self._output.kv_connector_output = connector.arrived(sent)
        self._run.evicted.update(self._call_of(name).id for name in scheduled.preempted_req_ids or ())
        if tokens:
            self._forward(scheduled, self._batch(requests, tokens, sent), sent)
        else:
            for worker in self._workers:
                start = max(sent, worker.process.now)
                worker.call("execute_model", scheduled, start, start + MESSAGE_S, worker.busy_until)
        return _Later(self._workers[-1].process.now + self._message_s, self._output)

    def sample_tokens(self, grammar: object, non_block: bool) -> Future:
        sent, last = Process.current.now + self._message_s, self._stages[-1]
        sampling_s = self._cost.sampling_s([request.sampling_params for request in self._sampling])
        for worker in self._workers:
            start = max(sent, worker.process.now)
            launched = start + SAMPLER_LAUNCH_S
            done = max(worker.busy_until, launched) + sampling_s if worker in last else worker.busy_until
            worker.call("sample_tokens", grammar, start, launched, done)
        self._sampled_at.update((request.request_id, last[0].busy_until) for request in self._sampling)
        return _Later(last[0].busy_until + self._message_s, self._output)

    def _batch(self, requests: list, tokens: dict[str, int], now: float) -> Batch:
        context = attended = decodes = 0
        for request, count in zip(requests, tokens.values(), strict=True):
            context += request.num_computed_tokens
            attended += count * (request.num_computed_tokens - count // 2)
            decodes += count * (request.num_computed_tokens - count >= request.num_prompt_tokens)
        self._run.cache_use.append(self.scheduler.kv_cache_manager.usage)
        if decodes > self._plan.largest_graph:
            self._run.beyond_graphs.append(now)
        total = sum(tokens.values())
        return Batch(total, context, attended, decodes < total)

    def _forward(self, scheduled, batch: Batch, sent: float) -> None:
        """A stage's host waits for the launch of the stage before, and its GPU for that stage's kernels."""
        # A decode is scheduled before its input is sampled, but the first stage cannot begin it until then.
        inputs = (self._sampled_at.get(name, sent) for name in scheduled.num_scheduled_tokens)
        handed_over, computed = sent, max(sent, *inputs)
        for stage in self._stages:
            kernels_s, times, ends = self._cost.kernels_s(batch), [], []
            for worker in stage:
                change = self._change(sent, worker.rank)
                start = max(sent, worker.process.now) + change.late_s * self._rng.uniform(0.8, 1.2)
                launching = max(start, handed_over) + change.slow_launch_s * self._rng.uniform(0.8, 1.2)
                launched = launching + self._cost.launch_s(batch)
                # Without a graph the first kernels run while the rest are launched.
                first_kernel = max(launching if self._cost.is_eager(batch) else launched, worker.busy_until, computed)
                ends.append(max(first_kernel + kernels_s * change.slowdown, launched))
                times.append((start, launched))
            handed_over, computed = max(launched for _, launched in times), max(ends)
            for worker, (start, launched) in zip(stage, times, strict=True):
                worker.call("execute_model", scheduled, start, launched, computed)

    def _change(self, now: float, rank: int | None = None) -> Change:
        change = self._plan.change
        applies = change.start <= now < change.end and (change.ranks is None or rank in change.ranks)
        return change if applies else _UNCHANGED

    def _tokens_of(self, request, scheduled, now: float) -> list[int]:
        if request.is_prefill_chunk:
            return []
        if now >= self._call_of(request.request_id).until:
            return [STOP_TOKEN]
        tokens = [TOKEN]
        for _ in scheduled.scheduled_spec_decode_tokens.get(request.request_id, ()):
            if self._rng.random() >= (self._change(now).acceptance or self._plan.acceptance):
                break
            tokens.append(TOKEN)
        return tokens
