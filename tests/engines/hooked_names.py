"""Checks, without importing it, that a vLLM has every name that the plugin uses.

python -m tests.engines.hooked_names WHEEL_OR_FOLDER...
"""

import ast
import sys
import zipfile
from functools import cache
from pathlib import Path

from laggard.engines.vllm.plugin import _PATHS

NIXL = "distributed/kv_transfer/kv_connector/v1/nixl"
QUEUE = "peek_request prepend_requests"
# By module and class. `a|b` is either, and `a?` is a name that the plugin can do without.
NAMES = {
    "v1/core/sched/scheduler:Scheduler": """add_request schedule update_from_output get_request_counts set_pause_state
        pause_state requests vllm_config scheduler_config lora_config kv_cache_manager finished_recving_kv_req_ids
        max_num_running_reqs max_num_active_reqs? max_num_scheduled_tokens num_waiting_for_streaming_input waiting""",
    "v1/core/sched/interface:PauseState": "UNPAUSED PAUSED_ALL",
    "v1/core/sched/request_queue:FCFSRequestQueue": QUEUE,
    "v1/core/sched/request_queue:PriorityRequestQueue": QUEUE,
    "v1/core/sched/output:SchedulerOutput": """num_scheduled_tokens total_num_scheduled_tokens finished_req_ids
        preempted_req_ids scheduled_spec_decode_tokens""",
    "v1/core/kv_cache_manager:KVCacheManager": "usage allocate_slots delay_cache_blocks",
    "v1/request:Request": """request_id status num_tokens num_prompt_tokens num_computed_tokens lora_request
        structured_output_request""",
    "v1/request:RequestStatus": """WAITING PREEMPTED WAITING_FOR_REMOTE_KVS
        WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR|WAITING_FOR_FSM""",
    "v1/structured_output/request:StructuredOutputRequest": "_grammar structured_output_key",
    "lora/request:LoRARequest": "lora_name lora_int_id",
    "v1/outputs:ModelRunnerOutput": "sampled_token_ids",
    "v1/engine/__init__:EngineCoreRequest": "request_id external_req_id sampling_params",
    "v1/engine/__init__:EngineCoreOutput": "request_id",
    "v1/engine/__init__:EngineCoreOutputs": "outputs",
    "v1/engine/output_processor:OutputProcessor": """add_request abort_requests propagate_error request_states
        _update_stats_from_finished _finish_request?""",
    "v1/engine/output_processor:RequestState": """request_id request_index prompt_len lora_name max_tokens_param queue
        is_prefilling num_cached_tokens detokenizer parent_req stream_interval""",
    "v1/engine/detokenizer:IncrementalDetokenizer": "num_output_tokens",
    "v1/engine/parallel_sampling:ParentRequest": "n",
    "sampling_params:SamplingParams": """temperature top_k top_p min_p seed presence_penalty frequency_penalty
        repetition_penalty logit_bias allowed_token_ids bad_words structured_outputs logprobs num_logprobs?
        prompt_logprobs extra_args""",
    "v1/worker/worker_base:WorkerWrapperBase": "init_device worker",
    "v1/worker/worker_base:WorkerBase": "execute_model sample_tokens rank device vllm_config",
    f"{NIXL}/base_worker:NixlBaseConnectorWorker": "_recving_transfers? _pop_done_transfers?",
    f"{NIXL}/pull_worker:NixlPullConnectorWorker": "start_load_kv?",
    "config/compilation:CompilationConfig": "cudagraph_capture_sizes cudagraph_mode",
    "config/parallel:ParallelConfig": "distributed_executor_backend world_size data_parallel_index",
    "config/scheduler:SchedulerConfig": "enable_chunked_prefill max_num_batched_tokens async_scheduling_depth?",
    "config/speculative:SpeculativeConfig": "max_num_new_slots_for_drafting?",
    "config/structured_outputs:StructuredOutputsConfig": "reasoning_parser",
    "config/kv_transfer:KVTransferConfig": "kv_connector",
}


def wanted():
    yield from ((place, name) for place, names in NAMES.items() for name in names.split())
    for section, name in (path.split(".") for paths in _PATHS.values() for path in paths):
        module = section.removesuffix("_config")
        yield f"config/{module}:{'LoRA' if module == 'lora' else module.title()}Config", f"{name}?"


def missing(source):
    """`source` is a wheel, or the folder that holds the `vllm` package."""
    root = zipfile.Path(source) if Path(source).is_file() else Path(source)

    @cache
    def defined(place):
        module, name = place.split(":")
        file = root / "vllm" / f"{module}.py"
        body = ast.parse(file.read_text(encoding="utf-8")).body if file.exists() else []
        classes = [node for node in body if isinstance(node, ast.ClassDef) and node.name == name]
        return {_defines(node) for each in classes for node in ast.walk(each)}

    return [(place, name) for place, name in wanted() if defined(place).isdisjoint(name.rstrip("?").split("|"))]


def _defines(node):
    if isinstance(getattr(node, "ctx", None), ast.Store):
        return getattr(node, "attr", None) or getattr(node, "id", None)
    return node.name if isinstance(node, ast.FunctionDef) else node.arg if isinstance(node, ast.arg) else None


def needed(lacking):
    return [f"{place}.{name}" for place, name in lacking if not name.endswith("?")]


if __name__ == "__main__":
    found = {source: missing(source) for source in sys.argv[1:]}
    for source, lacking in found.items():
        print(f"{source}: {'lacks ' + ', '.join(needed(lacking)) if needed(lacking) else 'has all that is needed'}")
        if optional := [name[:-1] for _, name in lacking if name.endswith("?")]:
            print(f"  The plugin does without {', '.join(optional)}")
    sys.exit(any(map(needed, found.values())))
