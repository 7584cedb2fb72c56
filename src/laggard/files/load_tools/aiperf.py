"""Reads AIPerf's `profile_export.jsonl`, one record a request, and `gpu_telemetry_export.jsonl`, one a reading."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any, Generic, TypeVar

import msgspec

from laggard.files import summaries
from laggard.files.file import File, Reader, Row
from laggard.files.json_values import MAX_DOCUMENT_CHARS, first_keys, json_items
from laggard.files.load_tools.results import Count, EpochNs, Results, Timing, header_names, note_failure, shaped
from laggard.files.tables.fields import NS_IN, UNITS
from laggard.files.tables.table import label
from laggard.files.tables.tools import AIPERF
from laggard.records.outcomes import CLIENT_CLOSED
from laggard.records.own_figures import OnlySummary
from laggard.records.rows import RUN, GpuSample, Request
from laggard.runtime.codec import BadRow
from laggard.runtime.units import several

_OWN_METADATA = re.compile(r'"(?:record_processor_id|benchmark_phase|x_correlation_id|request_start_ns)"\s*:')
_LATER_PHASE = re.compile(r'"profiling_index"\s*:\s*[1-9]')

Value = TypeVar("Value")
_Time = Annotated[float, msgspec.Meta(ge=0, le=1e18)]
_Reading = Annotated[float, msgspec.Meta(ge=0, le=1e15)]
_GB = 10**9
_BLANK = 0x7FFFFFF0  # DCGM's placeholders for a missing reading begin here.
# Each field, with its names across versions and makers of GPU.
_READINGS = {
    "sm_clock_mhz": "sm_clock_frequency",
    "memory_clock_mhz": "memory_clock_frequency",
    "temperature_c": "gpu_temperature nvidia_temperature amd_temperature",
    "memory_temperature_c": "memory_temperature",
    "power_w": "gpu_power_usage nvidia_power_usage amd_power",
    "power_limit_w": "power_management_limit",
    "utilization_percent": "gpu_utilization nvidia_gpu_utilization amd_gfx_activity",
    "memory_utilization_percent": "memory_copy_utilization mem_utilization nvidia_memory_utilization amd_umc_activity",
    "memory_used_bytes": "gpu_memory_used nvidia_memory_used amd_memory_used",
    "memory_total_bytes": "gpu_memory_total",
}


class _Metric(msgspec.Struct, Generic[Value]):
    value: Value
    unit: str = ""


class _Metrics(msgspec.Struct):
    request_latency: _Metric[_Time] | None = None
    time_to_first_token: _Metric[_Time] | None = None
    inter_chunk_latency: _Metric[list[_Time]] | None = None
    input_sequence_length: _Metric[Count] | None = None
    usage_prompt_tokens: _Metric[Count] | None = None
    error_isl: _Metric[Count] | None = None
    output_sequence_length: _Metric[Count] | None = None
    output_token_count: _Metric[Count] | None = None
    usage_completion_tokens: _Metric[Count] | None = None
    usage_prompt_cache_read_tokens: _Metric[Count] | None = None


class _Metadata(msgspec.Struct):
    request_start_ns: EpochNs
    request_end_ns: EpochNs | None = None
    x_request_id: object = None
    benchmark_phase: object = None
    phase_kind: object = None
    phase_name: object = None
    profiling_index: Count | None = None
    was_cancelled: bool | None = None


class _Error(msgspec.Struct):
    code: int | None = None
    type: str | None = None


class _Record(msgspec.Struct):
    metadata: _Metadata
    metrics: _Metrics | None = None
    error: _Error | None = None


def _is_summary(file: File) -> bool:
    keys = first_keys(file).names
    return "aiperf_version" in keys or {"input_config", "error_summary"} <= keys


def _is_by_time(file: File) -> bool:
    return header_names(file)[:1] == ["timeslice"] or {"input_config", "timeslices"} <= first_keys(file).names


def _recognises(file: File) -> bool:
    keys = first_keys(file).names
    is_record = "metadata" in keys and bool(keys & {"metrics", "start_perf_ns"} and _OWN_METADATA.search(file.head))
    return is_record or _is_summary(file) or _is_by_time(file)


def _read(file: File) -> Iterator[Row]:
    if _is_summary(file):
        raise summaries.of_json(file, AIPERF)
    if _is_by_time(file) or "metrics" not in first_keys(file).names:
        raise OnlySummary(file.name, AIPERF.detail)
    several_runs = "profiling_index" in file.head and any(
        _LATER_PHASE.search(line) for _, line in file.lines(MAX_DOCUMENT_CHARS)
    )
    results, warm_up = Results(file), 0
    for where, item in json_items(file):
        with file.skipping(where):
            record = shaped(item, _Record)
            about = record.metadata
            if label(about.phase_kind or about.benchmark_phase).lower() == "warmup":
                warm_up += 1
                continue
            request = _request(record)
            if several_runs:
                request.labels[RUN] = f"{about.profiling_index or 0} {label(about.phase_name)[:40]}".strip()
            yield from results.rows(request, _timing(record, request))
    if warm_up:
        file.notes.append(f"Left out {several(warm_up, 'warm-up request')}.")


def _request(record: _Record) -> Request:
    metrics, error = record.metrics or _Metrics(), record.error
    request = Request(
        label(record.metadata.x_request_id),
        int(record.metadata.request_start_ns),
        0,
        prompt_tokens=_count(metrics.input_sequence_length, metrics.usage_prompt_tokens, metrics.error_isl),
        output_tokens=_count(
            metrics.output_sequence_length, metrics.output_token_count, metrics.usage_completion_tokens
        ),
        cached_tokens=_count(metrics.usage_prompt_cache_read_tokens),
    )
    if record.metadata.was_cancelled or (error and error.code == CLIENT_CLOSED):
        request.outcome = "cancelled"
    elif error:
        note_failure(request, error.type or "", error.code if error.code in range(600) else None)
    return request


def _count(*metrics: _Metric[Count] | None) -> int | None:
    return next((metric.value for metric in metrics if metric), None)


def _timing(record: _Record, request: Request) -> Timing:
    metrics, end_ns = record.metrics or _Metrics(), record.metadata.request_end_ns
    latency, first, gaps = metrics.request_latency, metrics.time_to_first_token, metrics.inter_chunk_latency
    e2e_ns = None if end_ns is None else int(end_ns) - request.start_ns
    if latency:
        e2e_ns = _ns(latency.value, latency.unit)
    if not e2e_ns and request.outcome == "completed":
        raise BadRow("it has no error and no `request_latency`")
    ttft_ns = _ns(first.value, first.unit) if first and first.value else None
    return Timing(e2e_ns, ttft_ns, [_ns(gap, gaps.unit) for gap in gaps.value] if gaps else ())


def _ns(value: float, unit: str) -> int:
    if (ns_per := NS_IN.get(UNITS.get(unit.lower(), ""))) is None:
        raise BadRow("a time has no known unit")
    return round(value * ns_per)


class _Telemetry(msgspec.Struct):
    timestamp_ns: EpochNs
    gpu_uuid: str
    telemetry_data: dict[str, Any]
    gpu_index: Count | None = None
    gpu_model_name: object = None
    hostname: object = None


def _is_telemetry(file: File) -> bool:
    return {"telemetry_data", "gpu_uuid"} <= first_keys(file).names


def _read_telemetry(file: File) -> Iterator[Row]:
    for where, item in json_items(file):
        with file.skipping(where):
            record = shaped(item, _Telemetry)
            labels = label(record.gpu_uuid), label(record.hostname), label(record.gpu_model_name)
            yield GpuSample(int(record.timestamp_ns), *labels, record.gpu_index, **_readings(record.telemetry_data))


def _readings(data: dict[str, Any]) -> dict[str, Any]:
    numbers = {}
    for name, raw in data.items():
        with suppress(BadRow):
            numbers[name] = shaped(raw, _Reading)
    found: dict[str, Any] = {}
    for field, names in _READINGS.items():
        value = next((numbers[name] for name in names.split() if name in numbers), _BLANK)
        # A GPU that lacks a temperature sensor reports 0.
        if value < _BLANK and (value or not field.endswith("_c")):
            found[field] = value if field.endswith("_w") else round(value * _GB if field.endswith("_bytes") else value)
    # Under its older name, `power_violation`, the unit depends on a version that the file does not state.
    if (capped_us := numbers.get("nvidia_power_violation")) is not None:
        found["power_cap_ns_total"] = round(capped_us * 1000)
    return found


READER = Reader("AIPerf", _recognises, _read)
GPU_READER = Reader("AIPerf GPU telemetry", _is_telemetry, _read_telemetry)
