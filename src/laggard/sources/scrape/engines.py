"""What each engine calls its queue, its cache use, its preemptions and its prefix hits."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from prometheus_client.samples import Sample

from laggard.records.groups import grouped
from laggard.records.rows import Gauge

Series = Mapping[str, list[Sample]]


class MetricNames(NamedTuple):
    """After a space comes a value that one of the series' labels must have."""

    engine: str
    running: str = ""
    waiting: str = ""
    kv_usage: str = ""
    preemptions: str = ""
    prefix_hits: str = ""
    prefix_queries: str = ""
    omits_zeros: bool = False  # Its counters of preemptions and hits are absent until they first rise.

    @property
    def selectors(self) -> list[str]:
        return [selector for selector in self[1:-1] if selector]


# For each gauge, the first name that a page has is used.
ENGINES = (
    MetricNames(
        "vllm",
        running="vllm_num_requests_running",
        waiting="vllm_num_requests_waiting",
        kv_usage="vllm_kv_cache_usage_perc",
        preemptions="vllm_num_preemptions_total",
        prefix_hits="vllm_prefix_cache_hits_total",
        prefix_queries="vllm_prefix_cache_queries_total",
    ),
    MetricNames(
        "vllm",  # Older releases.
        kv_usage="vllm_gpu_cache_usage_perc",
        prefix_hits="vllm_gpu_prefix_cache_hits_total",
        prefix_queries="vllm_gpu_prefix_cache_queries_total",
    ),
    MetricNames(
        "sglang",
        running="sglang_num_running_reqs",
        waiting="sglang_num_queue_reqs",
        kv_usage="sglang_token_usage",
        preemptions="sglang_num_retracted_requests_total",
        prefix_hits="sglang_cached_tokens_total",
        prefix_queries="sglang_prompt_tokens_total",
        omits_zeros=True,
    ),
    MetricNames(
        "tensorrt-llm",
        running="trtllm_num_requests_running",
        waiting="trtllm_num_requests_waiting",
        kv_usage="trtllm_kv_cache_utilization",
        prefix_hits="trtllm_prompt_cached_tokens_total",
        prefix_queries="trtllm_prompt_tokens_total",
    ),
    MetricNames(
        "triton",  # With TensorRT-LLM as its backend.
        running="nv_trt_llm_request_metrics scheduled",
        waiting="nv_trt_llm_request_metrics waiting",
        kv_usage="nv_trt_llm_kv_cache_block_metrics fraction",
    ),
    MetricNames("triton", waiting="nv_inference_pending_request_count"),
    MetricNames("tgi", running="tgi_batch_current_size", waiting="tgi_queue_size"),
    MetricNames(
        "llama.cpp",
        running="llamacpp_requests_processing",
        waiting="llamacpp_requests_deferred",
        kv_usage="llamacpp_kv_cache_usage_ratio",
    ),
)
NAMES = {selector.partition(" ")[0] for names in ENGINES for selector in names.selectors}
# Series that differ only in these describe the same requests.
_COPIES = {"tp_rank", "pp_rank", "moe_ep_rank", "attn_cp_rank", "pid"}
_MAX_COUNT = 2**53


def gauge(series: Series, t_ns: int) -> Gauge | None:
    """Counts are summed over a page's engines and models. Cache use is that of the fullest."""
    engines = [each for each in ENGINES if any(_values(series, [name], _MAX_COUNT) for name in each.selectors)]
    zeros = (name for each in engines if each.omits_zeros for name in (each.preemptions, each.prefix_hits))
    series = {**{name: [Sample(name, {}, 0)] for name in zeros}, **series}
    row = Gauge(
        t_ns,
        running=_total(series, *(each.running for each in engines)),
        waiting=_total(series, *(each.waiting for each in engines)),
        kv_usage=max(_values(series, (each.kv_usage for each in engines), most=1), default=None),
        preemptions_total=_total(series, *(each.preemptions for each in engines)),
    )
    counted = ((_total(series, each.prefix_hits), _total(series, each.prefix_queries)) for each in engines)
    row.prefix_hits_total, row.prefix_queries_total = next((pair for pair in counted if None not in pair), (None, None))
    return None if row == Gauge(t_ns) else replace(row, engine=engines[0].engine)


def _total(series: Series, *selectors: str) -> int | None:
    values = _values(series, selectors, _MAX_COUNT)
    return round(total) if values and (total := sum(values)) <= _MAX_COUNT else None


def _values(series: Series, selectors: Iterable[str], most: float) -> list[float]:
    """One for each engine and model, or none at all if one of them has no sound value."""
    samples = next(filter(None, (_selected(series, selector) for selector in selectors)), [])
    # With priorities on, SGLang gives the total under an empty priority, and then its parts.
    samples = [sample for sample in samples if not sample.labels.get("priority")] or samples
    engines = grouped(
        samples, lambda sample: frozenset(pair for pair in sample.labels.items() if pair[0] not in _COPIES)
    )
    sound = [[float(copy.value) for copy in copies if 0 <= copy.value <= most] for copies in engines.values()]
    return [max(values) for values in sound] if all(sound) else []


def _selected(series: Series, selector: str) -> list[Sample]:
    name, _, value = selector.partition(" ")
    return [sample for sample in series.get(name, ()) if not value or value in sample.labels.values()]
