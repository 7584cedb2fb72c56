"""The fields of request logs and GPU logs, and the column names that are recognised for each."""

import re
import unicodedata
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

NS_IN = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9, "min": 60 * 10**9, "h": 3600 * 10**9}
_SPELLINGS = {
    "ns": "nanos nano nanoseconds nsec",
    "us": "μs micros microseconds usec",
    "ms": "millis milliseconds millisecond msec msecs",
    "s": "sec secs second seconds",
    "min": "m mins minutes",
    "h": "hours",
    "utc": "gmt",
    "w": "watts",
    "mw": "",
    "mhz": "",
    "c": "celsius",
    "%": "percent pct",
    "bytes": "b",
    "kib": "kb",
    "mib": "mb",
    "gib": "gb",
}
UNITS = {spelling: unit for unit, others in _SPELLINGS.items() for spelling in (unit, *others.split())}
_NOT_IN_NAMES = ("min", "m", "b")  # `latency_min` is a minimum.
_GLUED = re.compile(r"(.+?)(ms|us|ns|secs?|seconds|millis|utc)")
_SPLIT_UNIT = re.compile(r"\b([kmg]i b|m w|m hz)\b")  # MiB looks like two words.
_FILLERS = ("in", "unix", "epoch")


class Match(NamedTuple):
    field: str
    unit: str
    rank: int  # Of several columns for one field, the lowest is taken.
    depth: int = 0  # Of its key in a JSON object.


class FieldNames:
    """The names by which each field goes, best first. A field's own name is one, with or without its unit.

    `E2E Latency (ms)`, `e2eLatencyMs` and `e2e_latency_ms` are one name.
    """

    def __init__(self, aliases: Mapping[str, str]) -> None:
        self.fields = tuple(aliases)
        self._known: dict[str, Match] = {}
        for field, others in aliases.items():
            for rank, name in enumerate((field, *others.split())):
                self._known.setdefault("".join(words(name)), Match(field, "", rank))
        for field, others in aliases.items():
            self._known.setdefault(stem(field), Match(field, "", len(others.split()) + 1))

    def match(self, name: str) -> Match | None:
        whole, unit = "".join(words(name)), unit_in(name)
        for key in (whole, stem(name)):
            if key in self._known:
                return self._known[key]._replace(unit=unit)
        if (glued := _GLUED.fullmatch(whole)) and glued[1] in self._known:
            return self._known[glued[1]]._replace(unit=UNITS[glued[2]])
        return None


@lru_cache(maxsize=4096)
def words(name: str) -> tuple[str, ...]:
    apart = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name[:200])).lower()
    return tuple(re.findall(r"[^\W_]+|%", _SPLIT_UNIT.sub(lambda unit: unit[0].replace(" ", ""), apart)))


def unit_in(name: str) -> str:
    parts = words(name)
    return UNITS.get(parts[-1], "") if len(parts) > 1 and parts[-1] not in _NOT_IN_NAMES else ""


def stem(name: str) -> str:
    """The name without its unit, case and punctuation."""
    parts = list(words(name)[: -1 if unit_in(name) else None])
    while len(parts) > 1 and parts[-1] in _FILLERS and unit_in(name):
        parts.pop()
    return "".join(parts)


def unit_of(text: str) -> str:
    """The standard spelling of a unit that stands alone, such as `[MiB]`."""
    spelling = "".join(words(text))
    return UNITS.get(spelling, spelling)


_TIME = (
    "timestamp ts msec time_iso8601 time_local datetime date_time created_at created time_unix unix_time epoch t date"
)

REQUEST_NAMES = FieldNames(
    {
        "id": "request_id req_id x_request_id response_id completion_id rid uuid",
        "start": "start_time start_ts start_timestamp started started_at start_at request_start request_start_time "
        "t_start ts_start time_start start_unix begin begin_time sent sent_at send_time sent_time send_ts submit_time "
        "submitted_at arrival arrival_time arrived_at received_at requested_at request_timestamp t0 "
        "launch_time send_timestamp",
        "end": "end_time end_ts end_timestamp ended ended_at end_at request_end request_end_time t_end ts_end time_end "
        "end_unix finish finish_time finished_at completed_at completion_timestamp done_at stop_time "
        "response_timestamp",
        "time": _TIME,
        "e2e": "e2e_latency e2e_time e2el end_to_end end_to_end_latency total_latency request_latency latency "
        "request_duration total_duration duration total_time request_time response_time elapsed elapsed_time "
        "time_taken took wall_time latency_e2e latency_total time_total response_latency resp_time "
        "inference_latency inference_time processing_time total_ms total_s rt_ms upstream_response_time "
        "latencies e2e_latencies response_times",
        "ttft": "time_to_first_token ttft_latency ttft_time first_token_latency first_chunk_latency "
        "time_to_first_chunk ttfts",
        "first_token": "first_token_time first_token_at first_token_ts first_token_timestamp t_first_token t_first "
        "first_chunk first_chunk_time first_chunk_at completion_start_time",
        "queue": "queue_time queue_wait queue_wait_time queue_duration queue_latency queue_delay time_in_queue "
        "queued_time queueing_time",
        "load": "load_duration load_time",
        "prefill": "prefill_time prefill_duration prefill_latency prompt_eval_duration",
        "decode": "decode_time decode_duration decode_latency eval_duration",
        "gaps": "itls itl inter_token_latencies inter_token_latency inter_chunk_latency chunk_gaps token_gaps",
        "chunk_times": "token_times chunk_timestamps token_timestamps chunk_offsets",
        "prompt_tokens": "input_tokens prompt_len prompt_length input_len input_length context_tokens tokens_in "
        "in_tokens num_prompt_tokens num_input_tokens prompt_token_count input_token_count prompt_eval_count isl "
        "number_input_tokens",
        "output_tokens": "completion_tokens generated_tokens output_len output_length tokens_out out_tokens "
        "gen_tokens response_tokens num_output_tokens num_generated_tokens output_token_count eval_count osl "
        "number_output_tokens generation_tokens tokens_generated",
        "cached_tokens": "cached_prompt_tokens num_cached_tokens cache_read_input_tokens cache_read_tokens "
        "prompt_eval_cached_count",
        "max_tokens": "max_completion_tokens max_output_tokens max_new_tokens",
        "request_bytes": "request_length request_size bytes_received bytes_in",
        "attempts": "attempt_count upstream_request_attempt_count tries",
        "retries": "retry_count num_retries",
        "http_status": "status_code http_status_code response_code response_status response_status_code http_code",
        "status": "outcome request_status",
        "success": "ok succeeded successful is_success",
        "error": "err errors is_error failed error_message error_msg error_str error_type error_code exception "
        "response_flags",
        "cancelled": "canceled aborted",
        "finish_reason": "stop_reason done_reason",
        "model": "model_name served_model_name model_id",
        "route": "endpoint path uri request_uri request_path url request call_type",
        "tenant": "tenant_id tenant_name customer customer_id team team_id org org_id user user_id end_user username "
        "remote_user client_id",
        "replica": "replica_id pod pod_name instance upstream_addr upstream_host upstream backend",
        "trace_id": "traceparent",
        "run": "run_id run_name",
        "warmup": "is_warmup benchmark_phase phase",
    }
)

# Columns that are not read, but show what a row is or what unit a latency is in.
SIGNS = FieldNames(
    {
        "span": "span_id",
        "parent": "parent_id parent_span_id parent_run_id parent_observation_id",
        "metric": "metric_name",
        "value": "metric_value",
        "done": "",
        "statistic": "stat percentile percentiles quantile",
        "kind": "type event record_type",
        "frequency": "count counts frequency freq occurrences",
        "run_size": "num_requests n_requests request_count total_requests completed_requests successful_requests "
        "requests num_prompts n_prompts completed successful success_count",
        "request_throughput": "requests_per_second requests_per_sec requests_per_s req_per_sec req_per_s "
        "throughput_rps achieved_rps achieved_qps",
        "swept": "concurrency batch_size request_rate num_users concurrent_requests concurrent_users users qps rps",
        "token_rate": "tokens_per_second tokens_per_sec tokens_per_s tokens_sec tok_per_s tok_s tps",
    }
)

# Each reading is named as in GpuSample. nvidia-smi's header spells a field in full, whichever alias was asked for.
GPU_NAMES = FieldNames(
    {
        "time": _TIME,
        "gpu": "index gpu_index gpu_id gpu_idx",
        "uuid": "gpu_uuid",
        "bus_id": "pci.bus_id gpu_bus_id",
        "name": "gpu_name",
        "host": "hostname",
        "sm_clock_mhz": "clocks.current.sm clocks.sm clocks.current.graphics clocks.gr graphics_clock gpu_clock clock",
        "max_sm_clock_mhz": "clocks.max.sm clocks.max.graphics clocks.max.gr",
        "memory_clock_mhz": "clocks.current.memory clocks.mem mem_clock",
        "temperature_c": "temperature.gpu gpu_temperature gpu_temp temp",
        "memory_temperature_c": "temperature.memory memory_temp mem_temp",
        "power_w": "power.draw power.draw.instant power.draw.average gpu_power power_used power_usage "
        "power_consumption",
        "power_limit_w": "enforced.power.limit power_cap",
        "utilization_percent": "utilization.gpu gpu_utilization gpu_util util utilisation",
        "memory_utilization_percent": "utilization.memory memory_util mem_util",
        "memory_used_bytes": "mem_used",
        "memory_total_bytes": "mem_total",
        "throttle_mask": "clocks_event_reasons.active clocks_throttle_reasons.active throttle_reasons throttle",
        "ecc_corrected_total": "ecc.errors.corrected.volatile.total",
        "ecc_uncorrected_total": "ecc.errors.uncorrected.volatile.total",
    }
)
