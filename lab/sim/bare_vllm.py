"""vLLM's own step loop and scheduler on a `Bench`, in the engine's venv: `python -m lab.sim.bare_vllm FOLDER`."""

import json
import pickle
import queue
import random
import sys
from collections import deque
from concurrent.futures import Future
from pathlib import Path

import torch
from vllm import config as configs
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from lab.sim.bench import STOP_TOKEN, BareStep, Bench, Case, Member, cases_in
from lab.sim.plan import BLOCK_TOKENS

MODEL = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "max_position_embeddings": 512}


class _Result(Future):
    def __init__(self, bench: Bench, step: BareStep | None, output: ModelRunnerOutput) -> None:
        self._bench, self._step, self._output = bench, step, output

    def result(self, timeout: float | None = None) -> ModelRunnerOutput:
        if self._step:
            self._bench.take_in(self._step)
        return self._output


class _Executor:
    def __init__(self, bench: Bench, scheduler: Scheduler) -> None:
        self._bench, self._scheduler = bench, scheduler

    def execute_model(self, scheduled, non_block: bool) -> Future:
        members, sampled = [], []
        for name, tokens in scheduled.num_scheduled_tokens.items():
            request = self._scheduler.requests[name]
            context = request.num_computed_tokens - tokens
            reads = (
                name not in scheduled.scheduled_cached_reqs.req_ids
                or name in scheduled.scheduled_cached_reqs.resumed_req_ids
            )
            reads = reads or request.was_chunk
            request.was_chunk = request.is_prefill_chunk
            members.append(Member(name, tokens * reads, tokens * (not reads), context))
            sampled.append([] if request.is_prefill_chunk else [self._bench.token_of(members[-1])])
        names = [member.id for member in members]
        output = ModelRunnerOutput(names, {name: place for place, name in enumerate(names)}, sampled)
        self._result = _Result(self._bench, self._bench.launch(members) if members else None, output)
        return self._result

    def sample_tokens(self, _grammar: object, non_block: bool) -> Future:
        return self._result


def play(case: Case, model: configs.ModelConfig) -> list[BareStep]:
    flags = {name[2:].replace("-", "_"): json.loads(value) for name, value in case.flags.items()}
    blocks, caches = flags.pop("num_gpu_blocks_override"), flags.pop("enable_prefix_caching")
    config = configs.VllmConfig(
        model_config=model,
        scheduler_config=configs.SchedulerConfig(**flags, max_model_len=model.max_model_len, is_encoder_decoder=False),
        cache_config=configs.CacheConfig(block_size=BLOCK_TOKENS, enable_prefix_caching=caches),
    )
    overlaps = config.scheduler_config.async_scheduling = flags["async_scheduling"]  # The CPU platform took it out.
    config.cache_config.num_gpu_blocks = blocks
    layers = FullAttentionSpec(block_size=BLOCK_TOKENS, num_kv_heads=1, head_size=1, dtype=torch.float32)
    cache = KVCacheConfig(blocks, [], [KVCacheGroupSpec(["layer"], layers)])
    scheduler = (AsyncScheduler if overlaps else Scheduler)(
        config, cache, StructuredOutputManager(config), BLOCK_TOKENS
    )
    bench, core = Bench(case), EngineCore.__new__(EngineCore)  # Its own constructor would load a model.
    core.vllm_config, core.scheduler, core.model_executor = config, scheduler, _Executor(bench, scheduler)
    core.batch_queue_size, core.batch_queue, core.aborts_queue = 2, deque(maxlen=2), queue.Queue()
    core.is_mm_encoder_only = core.is_pooling_model = core.check_for_draft_tokens = core.log_stats = False
    core._weight_version = "default"
    hasher = get_request_block_hasher(BLOCK_TOKENS, sha256) if caches else None
    while (calls := bench.arrivals(not scheduler.has_requests() and not core.batch_queue)) is not None:
        for call in calls:
            asked = SamplingParams(max_tokens=call.output + case.unused, stop_token_ids=[STOP_TOKEN])
            prompt = random.Random(call.id).choices(range(100, 8000), k=call.prompt)
            scheduler.add_request(Request(call.id, prompt, asked, None, block_hasher=hasher))
        outputs, _ = core.step_with_batch_queue() if overlaps else core.step()
        if emitted := [each.request_id for batch in (outputs or {}).values() for each in batch.outputs]:
            next(step for step in reversed(bench.steps) if step.taken_in).emitted = emitted
    return bench.steps


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / "config.json").write_text(json.dumps(MODEL))
    init_none_hash(sha256)
    model = configs.ModelConfig(model=str(folder), skip_tokenizer_init=True)
    for case, path in cases_in(folder):
        path.write_bytes(pickle.dumps(play(case, model)))
