"""This process's plugin, and the settings of vLLM that explain latency. The others may hold secrets."""

from typing import Any

from laggard.engines.common.hooks import Plugin, attribute
from laggard.records.engines import VLLM

plugin = Plugin("vllm")

# By setting: a path in vLLM's config for each of its flags.
_PATHS = {
    "slots": ("scheduler_config.max_num_seqs", "scheduler_config.max_num_active_seqs"),
    "token_budget": ("scheduler_config.max_num_batched_tokens", "scheduler_config.max_num_scheduled_tokens"),
    "prefill_chunk": ("scheduler_config.long_prefill_token_threshold",),
    "chunked_prefill": ("scheduler_config.enable_chunked_prefill",),
    "async_scheduling": ("scheduler_config.async_scheduling",),
    "max_length": ("model_config.max_model_len",),
    "eager": ("model_config.enforce_eager",),
    "kv_block": ("cache_config.block_size",),
    "kv_memory": ("cache_config.gpu_memory_utilization",),
    "stage_width": ("parallel_config.tensor_parallel_size",),
    "stages": ("parallel_config.pipeline_parallel_size",),
    "groups": ("parallel_config.data_parallel_size",),
    "front_ends": ("parallel_config._api_process_count",),
    "draft_tokens": ("speculative_config.num_speculative_tokens",),
    "adapters": ("lora_config.max_loras",),
    "cached_adapters": ("lora_config.max_cpu_loras",),
    "stream_interval": ("scheduler_config.stream_interval",),
    "kv_blocks": ("cache_config.num_gpu_blocks",),
    "prefix_caching": ("cache_config.enable_prefix_caching",),
    "whole_prompt_must_fit": ("scheduler_config.scheduler_reserve_full_isl",),
    "max_logprobs": ("model_config.max_logprobs",),
}
_IN_PROCESS = ("uni", "external_launcher")


def model_name(config: Any) -> str:
    return str(attribute(config, "model_config.served_model_name") or "")


def group_of(config: Any) -> int:
    """Which of the data-parallel engines this is."""
    return attribute(config, "parallel_config.data_parallel_index") or 0


def settings_of(config: Any) -> dict[str, Any]:
    """By flag."""
    values = {
        flag: attribute(config, path)
        for setting, paths in _PATHS.items()
        for flag, path in zip(VLLM.flags[setting], paths, strict=True)
    }
    [memory], [groups] = VLLM.flags["kv_memory"], VLLM.flags["groups"]
    # The flag's default may depend on the device.
    values[memory] = values[memory] or attribute(config, "cache_config.resolved_gpu_memory_utilization")
    # Each data-parallel engine of a dense model takes itself to be alone, but keeps its index.
    # So the first cannot tell, and only the front end may say that there is one.
    at_least = max(values[groups] or 1, 1 + group_of(config))
    values[groups] = at_least if at_least > 1 else None
    return values | {VLLM.flag(setting): value for setting, value in _derived(config).items()}


def _derived(config: Any) -> dict[str, Any]:
    """By setting. vLLM keeps a default for some of these while their feature is off."""
    sizes = attribute(config, "compilation_config.cudagraph_capture_sizes")
    has_graphs = sizes and attribute(config, "compilation_config.cudagraph_mode.name") != "NONE"
    is_async = attribute(config, "scheduler_config.async_scheduling")
    executor = attribute(config, "parallel_config.distributed_executor_backend")
    return {
        "graph_tokens": max(sizes) if has_graphs else None,
        "async_depth": attribute(config, "scheduler_config.async_scheduling_depth") if is_async else None,
        "in_process_worker": executor in _IN_PROCESS if isinstance(executor, str) else None,
        "multimodal": True if attribute(config, "model_config.is_multimodal_model") else None,
        "kv_connector": True if attribute(config, "kv_transfer_config.kv_connector") else None,
    }
