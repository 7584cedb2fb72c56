"""What each engine calls its queue, its cache use, its preemptions and its prefix hits."""

from collections.abc import Mapping
from statistics import fmean

from prometheus_client.samples import Sample

from laggard.records.groups import grouped
from laggard.records.rows import Gauge

Series = Mapping[str, list[Sample]]

# In each list, the first that a page has is used. After a space comes a value that one of its labels must have.
_RUNNING = (
    "vllm_num_requests_running",
    "sglang_num_running_reqs",
    "trtllm_num_requests_running",
    "nv_trt_llm_request_metrics scheduled",
    "tgi_batch_current_size",
    "llamacpp_requests_processing",
)
_WAITING = (
    "vllm_num_requests_waiting",
    "sglang_num_queue_reqs",
    "trtllm_num_requests_waiting",
    "nv_trt_llm_request_metrics waiting",
    "nv_inference_pending_request_count",
    "tgi_queue_size",
    "llamacpp_requests_deferred",
)
_KV_USAGE = (
    "vllm_kv_cache_usage_perc",
    "vllm_gpu_cache_usage_perc",
    "sglang_token_usage",
    "trtllm_kv_cache_utilization",
    "nv_trt_llm_kv_cache_block_metrics fraction",
    "llamacpp_kv_cache_usage_ratio",
)
_PREEMPTIONS = ("vllm_num_preemptions_total", "sglang_num_retracted_requests_total")
_QUERIES_BY_HITS = {
    "vllm_prefix_cache_hits_total": "vllm_prefix_cache_queries_total",
    "vllm_gpu_prefix_cache_hits_total": "vllm_gpu_prefix_cache_queries_total",
    "sglang_cached_tokens_total": "sglang_prompt_tokens_total",
    "trtllm_prompt_cached_tokens_total": "trtllm_prompt_tokens_total",
}
_HIT_RATE = ("vllm_gpu_prefix_cache_hit_rate", "sglang_cache_hit_rate", "trtllm_kv_cache_hit_rate")

NAMES = {
    selector.partition(" ")[0]
    for selectors in (_RUNNING, _WAITING, _KV_USAGE, _PREEMPTIONS, _HIT_RATE, *_QUERIES_BY_HITS.items())
    for selector in selectors
}
# Series that differ only in these describe the same requests.
_COPIES = {"tp_rank", "pp_rank", "moe_ep_rank", "attn_cp_rank", "pid"}
_MAX_COUNT = 2**53


def gauge(series: Series, t_ns: int) -> Gauge | None:
    """Counts are summed over a page's engines and models. Cache use is that of the fullest."""
    row = Gauge(
        t_ns,
        running=_total(series, *_RUNNING),
        waiting=_total(series, *_WAITING),
        kv_usage=max(_values(series, _KV_USAGE, most=1), default=None),
        preemptions_total=_total(series, *_PREEMPTIONS),
    )
    counted = ((_total(series, hits), _total(series, queries)) for hits, queries in _QUERIES_BY_HITS.items())
    row.prefix_hits_total, row.prefix_queries_total = next((pair for pair in counted if None not in pair), (None, None))
    if row.prefix_hits_total is None and (rates := _values(series, _HIT_RATE, most=1)):
        row.prefix_hit_rate = fmean(rates)
    return None if row == Gauge(t_ns) else row


def _total(series: Series, *selectors: str) -> int | None:
    values = _values(series, selectors, _MAX_COUNT)
    return round(total) if values and (total := sum(values)) <= _MAX_COUNT else None


def _values(series: Series, selectors: tuple[str, ...], most: float) -> list[float]:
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
