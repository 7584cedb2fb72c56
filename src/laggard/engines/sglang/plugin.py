"""This process's plugin, and the settings of SGLang that explain latency. The others may hold secrets."""

import sys
from typing import Any

from laggard.engines.common.hooks import Plugin, attribute
from laggard.records.engines import SGLANG

plugin = Plugin("sglang")

# By setting: a path in SGLang's resolved config for each of its flags.
_PATHS = {
    "slots": ("schedule.max_running_requests", "schedule.max_running_requests_cap"),
    "token_budget": ("schedule.chunked_prefill_size", "schedule.max_prefill_tokens"),
    "mixed_steps": ("schedule.enable_mixed_chunk",),
    "decode_interval": ("schedule.prefill_decode_interval",),
    "no_overlap": ("schedule.disable_overlap_schedule",),
    "admission_caution": ("schedule.schedule_conservativeness",),
    "max_length": ("model.context_length",),
    "kv_block": ("schedule.page_size",),
    "kv_memory": ("schedule.mem_fraction_static",),
    "kv_offload": ("memory.enable_hierarchical_cache",),
    "stage_width": ("parallel.tp_size",),
    "stages": ("parallel.pp_size",),
    "groups": ("parallel.dp_size",),
    "front_ends": ("serving.tokenizer_worker_num",),
    "draft_tokens": ("spec.speculative_num_draft_tokens",),
    "stream_interval": ("serving.stream_interval",),
}


def config(path: str) -> Any:
    """The first name is that of one of SGLang's functions such as `get_schedule`."""
    section, _, rest = path.partition(".")
    return attribute(getattr(sys.modules["sglang.srt.runtime_context"], f"get_{section}")(), rest)


def only_fills_the_cache(sampling_params: Any) -> bool:
    """With n > 1, such a sequence reads the prompt before the others begin. The response never names it."""
    return bool(sampling_params.n > 1 and sampling_params.max_new_tokens == 0)


def settings_of(scheduler: Any) -> dict[str, Any]:
    """By flag."""
    values = {
        flag: config(path)
        for setting, paths in _PATHS.items()
        for flag, path in zip(SGLANG.flags[setting], paths, strict=True)
    }
    graphs, has_adapters = config("exec.graph.cuda_graph_config.decode"), config("lora.enable_lora")
    eager = scheduler.device == "cpu" or attribute(graphs, "backend") == "disabled"
    derived = {
        # The scheduler works these three out where no flag gives them.
        "slots": scheduler.max_running_requests,
        "kv_tokens": scheduler.max_total_num_tokens,
        "max_length": scheduler.model_config.context_len,
        "eager": eager,
        # The flag counts requests, which with speculation are not tokens.
        "graph_tokens": None if eager or config("spec.speculative_algorithm") else attribute(graphs, "max_bs"),
        "adapters": config("lora.max_device_loras") if has_adapters else None,
        "cached_adapters": config("lora.max_host_loras") if has_adapters else None,
        "kv_connector": config("disagg.disaggregation_mode") != "null" or None,
        "multimodal": scheduler.model_config.is_multimodal or None,
        "tool_parser": bool(config("serving.tool_call_parser")) or None,
        "reasoning_parser": bool(config("serving.reasoning_parser")) or None,
    }
    return values | {SGLANG.flag(setting): value for setting, value in derived.items()}
