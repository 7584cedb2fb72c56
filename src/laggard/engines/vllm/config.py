"""The engine's settings that explain latency, by the flags that set them. No other is read: some hold keys."""

from typing import Any

from laggard.sdk.labels import label

_FLAGS = {
    "--max-num-seqs": "scheduler_config.max_num_seqs",
    "--max-num-batched-tokens": "scheduler_config.max_num_batched_tokens",
    "--max-num-active-seqs": "scheduler_config.max_num_active_seqs",
    "--max-num-scheduled-tokens": "scheduler_config.max_num_scheduled_tokens",
    "--long-prefill-token-threshold": "scheduler_config.long_prefill_token_threshold",
    "--enable-chunked-prefill": "scheduler_config.enable_chunked_prefill",
    "--async-scheduling": "scheduler_config.async_scheduling",
    "--max-model-len": "model_config.max_model_len",
    "--enforce-eager": "model_config.enforce_eager",
    "--block-size": "cache_config.block_size",
    "--gpu-memory-utilization": "cache_config.gpu_memory_utilization",
    "--tensor-parallel-size": "parallel_config.tensor_parallel_size",
    "--pipeline-parallel-size": "parallel_config.pipeline_parallel_size",
    "--data-parallel-size": "parallel_config.data_parallel_size",
    "--api-server-count": "parallel_config._api_process_count",
    "--speculative-config.num_speculative_tokens": "speculative_config.num_speculative_tokens",
}
_INDEX = "parallel_config.data_parallel_index"
_MEMORY_IN_FORCE = "cache_config.resolved_gpu_memory_utilization"  # Where the flag's default depends on the device.


def setting(config: Any, path: str) -> Any:
    for name in path.split("."):
        config = getattr(config, name, None)
    return config


def model_name(config: Any) -> str:
    return label(setting(config, "model_config.served_model_name"))


def engine_facts(config: Any) -> dict[str, Any]:
    values = {flag: setting(config, path) for flag, path in _FLAGS.items()}
    values["--gpu-memory-utilization"] = values["--gpu-memory-utilization"] or setting(config, _MEMORY_IN_FORCE)
    # Each data-parallel engine of a dense model takes itself to be alone, but keeps its index.
    values["--data-parallel-size"] = max(values["--data-parallel-size"] or 1, 1 + (setting(config, _INDEX) or 0))
    settings = {flag: str(value).lower() for flag, value in values.items() if isinstance(value, int | float)}
    return {"model": model_name(config), "settings": settings, "scheduler": setting(config, _INDEX) or 0}
