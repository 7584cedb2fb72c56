"""Run by the engine's Python: vLLM's own scheduler under the hooks, with no model and on a clock of its own.

It prints, for each case, what the recorder would have sent.
"""

import json
import os
from collections import deque
from concurrent.futures import Future
from types import SimpleNamespace

os.environ.update(LAGGARD_SOCKET="none", HF_HUB_OFFLINE="1", VLLM_LOGGING_LEVEL="ERROR", VLLM_PLUGINS="")

import inspect

import torch
from vllm.config import CacheConfig, ModelConfig, SchedulerConfig, VllmConfig
from vllm.lora.request import LoRARequest
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.output_processor import OutputProcessor
from vllm.v1.engine.parallel_sampling import ParentRequest
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from laggard.engines.common import hooks
from laggard.engines.vllm import frontend, scheduler
from laggard.engines.vllm.plugin import plugin
from laggard.sdk import channel, pauses, recorder, steps

MS = 10**6
clock = SimpleNamespace(ns=10**12)
for module in (hooks, recorder, steps, scheduler):
    module.monotonic_ns = lambda: clock.ns
channel.Channel.start = pauses.GcWatch._on_gc = lambda *_: None
scheduler.install()
frontend.install()
MODEL = ModelConfig(model="HuggingFaceTB/SmolLM2-135M-Instruct", max_model_len=4096, skip_tokenizer_init=True)


class Connector:
    """It has all but a block of the prompt named `remote`."""

    def get_num_new_matched_tokens(self, request, _local):
        return (request.num_prompt_tokens - 16, True) if request.request_id == "remote" else (0, False)

    def get_loaded_kv_cache_group_ids(self, *_):
        return (0,)

    def request_finished(self, *_):
        return False, None

    request_finished_all_groups = request_finished

    def __getattr__(self, _name):
        return lambda *_, **__: None


class Engine:
    def __init__(self, blocks=1000, slots=8, budget=4096, overlap=False, **more):
        plugin._recorder, self.sent, self.in_flight, self.depth = None, [], deque(), int(overlap)
        limits = {"max_num_seqs": slots, "max_num_batched_tokens": budget, "async_scheduling": overlap, **more}
        config = VllmConfig(
            model_config=MODEL,
            scheduler_config=SchedulerConfig(max_model_len=4096, is_encoder_decoder=False, **limits),
            cache_config=CacheConfig(block_size=16, enable_prefix_caching=False),
        )
        config.cache_config.num_gpu_blocks, config.cache_config.block_size = blocks, 16
        spec = FullAttentionSpec(block_size=16, num_kv_heads=1, head_size=1, dtype=torch.float32)
        cache = KVCacheConfig(num_blocks=blocks, kv_cache_tensors=[], kv_cache_groups=[KVCacheGroupSpec(["l"], spec)])
        kind = AsyncScheduler if overlap else Scheduler
        self.scheduler = kind(config, cache, StructuredOutputManager(config), block_size=16)

    def add(self, name, prompt=32, output=1000, adapter=0, **asked):
        lora = LoRARequest(f"adapter-{adapter}", adapter, "/none") if adapter else None
        params = SamplingParams(max_tokens=output, ignore_eos=True, **asked)
        request = Request(name, [1] * prompt, params, None, lora_request=lora)
        if request.structured_output_request:
            request.structured_output_request.grammar = Future()
        self.scheduler.add_request(request)
        return request

    def run(self, count, ms=10, tokens=1, loaded=None):
        for _ in range(count):
            output = self.scheduler.schedule()
            ids, requests = list(output.num_scheduled_tokens), self.scheduler.requests
            sampled = [[] if requests[name].is_prefill_chunk else [7] * tokens for name in ids]
            result = ModelRunnerOutput(ids, {name: n for n, name in enumerate(ids)}, sampled)
            result.kv_connector_output = loaded and KVConnectorOutput(finished_recving=loaded)
            self.in_flight.append((output, result))
            clock.ns += ms * MS
            if len(self.in_flight) > self.depth:
                self.scheduler.update_from_output(*self.in_flight.popleft())
            self.flush()
        return self

    def flush(self):
        while line := plugin._recorder._channel._next_line():
            self.sent += json.loads(line)
        return self


def blocked_head():
    engine = Engine(blocks=130)
    engine.add("holder", 900)
    engine.run(2)
    engine.add("large", 1600)
    engine.add("short")
    return engine.run(3)


def evicted():
    engine = Engine(blocks=8)
    engine.add("first")
    engine.add("second")
    return engine.run(25)


def slots():
    engine = Engine(blocks=130, slots=1)
    engine.add("holder", 1900)
    engine.add("short")
    return engine.run(3)


def budget():
    engine = Engine(budget=64)
    engine.add("long", 1000)
    engine.add("short")
    return engine.run(3)


def adapter():
    engine = Engine(blocks=130)
    engine.scheduler.lora_config = SimpleNamespace(max_loras=1)
    engine.add("holder", 1500, output=250, adapter=1)
    engine.add("other", adapter=2)
    return engine.run(260)


def grammar():
    """It is compiled after 1 s, while the only slot stays taken."""
    engine = Engine(slots=1)
    engine.add("holder")
    request = engine.add("json", structured_outputs=StructuredOutputsParams(json={"title": "secret"}))
    engine.run(100)
    request.structured_output_request._grammar.set_result(object())
    return engine.run(50)


def remote():
    engine = Engine(overlap=True)
    engine.scheduler.connector = Connector()
    engine.add("remote", 160, output=3)
    return engine.run(1200, ms=1).run(1, ms=1, loaded={"remote"}).run(1, ms=1).run(4).run(1000, ms=1)


def crowd():
    engine = Engine()
    engine.scheduler.lora_config = SimpleNamespace(max_loras=1)
    for number in range(3001):
        engine.add(f"r{number}", adapter=2 if number else 1)
    return engine.run(25, ms=100)


def speculation():
    engine = Engine()
    request = engine.add("r")
    engine.run(1)
    for _ in range(5):
        request.spec_token_ids = [7] * 4
        engine.run(1, tokens=2)
    return engine


def paused():
    """For 2.5 s, after the running request was allowed to finish."""
    engine = Engine()
    engine.add("draining", output=5)
    engine.run(1)
    engine.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    engine.add("new")
    engine.run(5)
    clock.ns += 2490 * MS
    engine.flush().scheduler.set_pause_state(PauseState.UNPAUSED)
    return engine.run(1)


def sampling():
    engine, processor = Engine(), OutputProcessor(None, log_stats=False, stream_interval=20)
    costly = SamplingParams(n=8, logprobs=20, top_p=0.9, presence_penalty=0.5)
    for name, params in {"costly": costly, "plain": SamplingParams(temperature=0, top_k=5)}.items():
        unused = {key: None for key, it in inspect.signature(EngineCoreRequest).parameters.items()}
        lora = LoRARequest("a", 1, "/none") if params.n > 1 else None
        given = {"request_id": name, "external_req_id": name, "prompt_token_ids": [1], "lora_request": lora}
        request = EngineCoreRequest(**unused | given | {"sampling_params": params, "arrival_time": 0.0})
        processor.add_request(request, None, ParentRequest(request) if params.n > 1 else None)
    return engine.flush()


CASES = (blocked_head, evicted, slots, budget, adapter, grammar, remote, crowd, speculation, paused, sampling)
print(json.dumps({case.__name__: case().sent for case in CASES} | {"faults": [["dropped", [plugin.faults]]]}))
