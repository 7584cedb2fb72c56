"""What engines have in common: the roles of their processes, and their settings, with each engine's flags for them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from laggard.records.rows import Process

# A process is named for its role. A worker's name also has its rank.
FRONT_END, SCHEDULER, WORKER = "api", "engine", "worker"

# Each setting, and the words that advice uses where an engine has no flag for it.
SETTINGS = {
    "slots": "the limit on running requests",
    "token_budget": "the limit on tokens in a step",
    "prefill_chunk": "the limit on one prompt's tokens in a step",
    "chunked_prefill": "chunked prefill",
    "async_scheduling": "async scheduling",
    "max_length": "the limit on a request's tokens",
    "eager": "running without CUDA graphs",
    "kv_block": "the size of a KV block",
    "kv_memory": "the KV cache's share of GPU memory",
    "kv_offload": "KV offloading",
    "weight_offload": "the offloading of weights",
    "stage_width": "the number of tensor-parallel ranks",
    "stages": "the number of pipeline stages",
    "groups": "the number of data-parallel engines",
    "front_ends": "the number of API servers",
    "draft_tokens": "the number of speculative tokens",
    "numa_binding": "NUMA binding",
    "expert_balancing": "expert load balancing",
    "gc_log": "gc.set_debug(gc.DEBUG_STATS)",
    "compile_cache": "the cache of compiled kernels",
    "adapters": "the limit on adapters in a step",
    "cached_adapters": "the limit on adapters in host memory",
    "stream_interval": "the number of tokens in a streamed chunk",
    "tool_parser": "the parser of tool calls",
    "reasoning_parser": "the parser of reasoning",
    "graph_tokens": "the size of the largest CUDA graph",  # In tokens. It has no value where there are no graphs.
    "kv_blocks": "the number of KV blocks",
    "prefix_caching": "prefix caching",
    "kv_connector": "the KV connector",
    "multimodal": "the limit on images, audio and video in a prompt",
    "whole_prompt_must_fit": "reserving cache for the whole prompt",
    "async_depth": "the number of steps scheduled ahead",
    "in_process_worker": "running the worker in the scheduler's process",
    "max_logprobs": "the limit on a request's logprobs",
    "max_n": "the limit on a request's sequences",
    "grammar_backend": "the backend for structured output",
    "kv_tokens": "the number of tokens in the KV cache",
    "mixed_steps": "decoding in the steps that read prompts",  # It has a value only where that can be off.
    "decode_interval": "the number of decode steps between two prefill steps",
    "admission_caution": "the cache that is reserved for running requests' output",
    "no_overlap": "running one step at a time",
    "instances": "the number of the model's instances",
    "batching": "dynamic batching",
    "batch_delay": "the time that a batch may wait to fill",
}
_PLACEHOLDER = re.compile(r"\{(\w+)\}")


class Engine(NamedTuple):
    title: str
    flags: Mapping[str, tuple[str, ...]]  # By setting. Where several flags limit one thing, the lowest is in force.
    oldest: str = ""  # The first release that its plugin records rightly. "" if it has no plugin.

    def flag(self, setting: str) -> str:
        """The one that people set."""
        return self.flags[setting][0]

    def is_too_old(self, version: str) -> bool:
        """False for a version that says nothing, as that of a build from source may."""
        release = _release(version)
        return any(release) and release < _release(self.oldest)


def _release(version: str) -> tuple[int, ...]:
    found = re.match(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})", version)
    return tuple(map(int, found.groups())) if found else ()


VLLM = Engine(
    "vLLM",
    {
        "slots": ("--max-num-seqs", "--max-num-active-seqs"),
        "token_budget": ("--max-num-batched-tokens", "--max-num-scheduled-tokens"),
        "prefill_chunk": ("--long-prefill-token-threshold",),
        "chunked_prefill": ("--enable-chunked-prefill",),
        "async_scheduling": ("--async-scheduling",),
        "max_length": ("--max-model-len",),
        "eager": ("--enforce-eager",),
        "kv_block": ("--block-size",),
        "kv_memory": ("--gpu-memory-utilization",),
        "kv_offload": ("--kv-offloading-size",),
        "weight_offload": ("--cpu-offload-gb",),
        "stage_width": ("--tensor-parallel-size",),
        "stages": ("--pipeline-parallel-size",),
        "groups": ("--data-parallel-size",),
        "front_ends": ("--api-server-count",),
        "draft_tokens": ("--speculative-config.num_speculative_tokens",),
        "numa_binding": ("--numa-bind",),
        "expert_balancing": ("--enable-eplb",),
        "gc_log": ("VLLM_GC_DEBUG=1",),
        "compile_cache": ("VLLM_CACHE_ROOT",),
        "adapters": ("--max-loras",),
        "cached_adapters": ("--max-cpu-loras",),
        "stream_interval": ("--stream-interval",),
        "tool_parser": ("--tool-call-parser",),
        "reasoning_parser": ("--reasoning-parser",),
        "graph_tokens": ("--max-cudagraph-capture-size",),
        "kv_blocks": ("--num-gpu-blocks-override",),
        "prefix_caching": ("--enable-prefix-caching",),
        "kv_connector": ("--kv-transfer-config",),
        "multimodal": ("--limit-mm-per-prompt",),
        "whole_prompt_must_fit": ("--scheduler-reserve-full-isl",),
        "async_depth": ("--async-scheduling-depth",),
        "in_process_worker": ("--distributed-executor-backend=uni",),
        "max_logprobs": ("--max-logprobs",),
        "max_n": ("VLLM_MAX_N_SEQUENCES",),
        "grammar_backend": ("--structured-outputs-config.backend",),
    },
    oldest="0.17.0",
)
SGLANG = Engine(
    "SGLang",
    {
        "slots": ("--max-running-requests", "--max-running-requests-cap"),
        "token_budget": ("--chunked-prefill-size", "--max-prefill-tokens"),
        "prefill_chunk": ("--chunked-prefill-size",),
        "mixed_steps": ("--enable-mixed-chunk",),
        "decode_interval": ("--prefill-decode-interval",),
        "no_overlap": ("--disable-overlap-schedule",),
        "admission_caution": ("--schedule-conservativeness",),
        "max_length": ("--context-length",),
        "eager": ("--disable-decode-cuda-graph",),
        "graph_tokens": ("--cuda-graph-max-bs-decode",),
        "kv_block": ("--page-size",),
        "kv_tokens": ("--max-total-tokens",),
        "kv_memory": ("--mem-fraction-static",),
        "kv_offload": ("--enable-hierarchical-cache",),
        "kv_connector": ("--disaggregation-mode",),
        "weight_offload": ("--cpu-offload-gb",),
        "stage_width": ("--tensor-parallel-size",),
        "stages": ("--pipeline-parallel-size",),
        "groups": ("--data-parallel-size",),
        "front_ends": ("--tokenizer-worker-num",),
        "draft_tokens": ("--speculative-num-draft-tokens",),
        "numa_binding": ("--numa-node",),
        "expert_balancing": ("--enable-eplb",),
        "gc_log": ("SGLANG_LOG_GC=1",),
        "compile_cache": ("SGLANG_CACHE_DIR",),
        "adapters": ("--max-device-loras",),
        "cached_adapters": ("--max-host-loras",),
        "stream_interval": ("--stream-interval",),
        "tool_parser": ("--tool-call-parser",),
        "reasoning_parser": ("--reasoning-parser",),
        "multimodal": ("--enable-multimodal",),
        "grammar_backend": ("--grammar-backend",),
    },
    oldest="1.0.1",
)
TRITON = Engine(  # These are keys of a model's config.pbtxt.
    "Triton",
    {
        "slots": ("max_batch_size",),
        "instances": ("instance_group",),
        "batching": ("dynamic_batching",),
        "batch_delay": ("max_queue_delay_microseconds",),
    },
)
LLAMA_CPP = Engine(
    "llama.cpp",
    {
        "slots": ("--parallel",),
        "token_budget": ("--batch-size",),
        "kv_memory": ("--ctx-size",),
        "kv_offload": ("--cache-ram",),
        "draft_tokens": ("--spec-draft-n-max",),
    },
)
# By the `engine` of a row, in lower case.
ENGINES = {"vllm": VLLM, "sglang": SGLANG, "triton": TRITON, "llama.cpp": LLAMA_CPP}


def flags_of_any_engine(setting: str) -> list[str]:
    return list(dict.fromkeys(flag for engine in ENGINES.values() for flag in engine.flags.get(setting, ())))


def _engine_with(given: Mapping[str, str]) -> str:
    """A recording may list flags and name no engine. "" unless one engine has more of them than any other."""
    counts = {name: len(given.keys() & chain(*engine.flags.values())) for name, engine in ENGINES.items()}
    best = [name for name, count in counts.items() if count == max(counts.values())]
    return best[0] if len(best) == 1 else ""


@dataclass(frozen=True)
class EngineSettings:
    """One engine's recorded flags, looked up by setting."""

    by_flag: Mapping[str, str]
    name: str = ""  # A key of ENGINES, another engine's name, or "" if no row tells.

    @classmethod
    def of(cls, processes: Sequence[Process], otherwise: str = "") -> "EngineSettings":
        """`otherwise` is the engine if none of the processes names one."""
        by_flag = {flag: value for process in processes for flag, value in process.settings.items()}
        name = next((process.engine for process in processes if process.engine), otherwise)
        return cls(by_flag, name.lower() or _engine_with(by_flag))

    def flag(self, setting: str) -> str | None:
        """The one that is in force. An engine without a table has only the known flags that it gave a value for."""
        if engine := ENGINES.get(self.name):
            flags: Sequence[str] = engine.flags.get(setting, ())
        else:
            flags = [flag for flag in flags_of_any_engine(setting) if flag in self.by_flag]
        numbers = {flag: number for flag in flags if (number := _number(self.by_flag.get(flag, ""))) is not None}
        return min(numbers, key=numbers.__getitem__, default=flags[0] if flags else None)

    def value(self, setting: str) -> str | None:
        return self.by_flag.get(self.flag(setting) or "")

    def number(self, setting: str) -> int | None:
        return _number(self.value(setting) or "")

    def fill(self, text: str) -> str:
        """Replaces each {setting} with its flag and present value."""

        def in_words(placeholder: re.Match[str]) -> str:
            setting = placeholder[1]
            name, value = self.flag(setting) or SETTINGS[setting], self.value(setting)
            return name if value is None else f"{name} (now {value})"

        return _PLACEHOLDER.sub(in_words, text)


def _number(value: str) -> int | None:
    return int(value) if value.isascii() and value.isdigit() and len(value) < 12 else None


def worker_name(rank: int) -> str:
    return f"{WORKER}{rank}"


def rank_of(process: str) -> int | None:
    number = process.removeprefix(WORKER)
    return int(number) if number != process and number.isascii() and number.isdigit() else None
