"""Reads AIPerf's `profile_export.jsonl`: one record a request."""

import re
from collections.abc import Iterator
from typing import Annotated, Generic, TypeVar

import msgspec

from laggard.files.file import File, Reader, Row
from laggard.files.json_values import MAX_DOCUMENT_CHARS, first_keys, json_items
from laggard.files.label import label
from laggard.files.load_tools.failures import note_failure
from laggard.files.load_tools.results import (
    Count,
    EpochNs,
    OnlySummary,
    Results,
    Timing,
    header_names,
    only_summary,
    shaped,
    skipping,
)
from laggard.files.logs.outcomes import CLIENT_CLOSED
from laggard.files.tables.names import NS_IN, UNITS
from laggard.records.rows import RUN, Request
from laggard.runtime.codec import BadRow
from laggard.runtime.units import several

_GIVE_RECORDS = "give AIPerf's profile_export.jsonl, which it writes with --export-level records"
_OWN_METADATA = re.compile(r'"(?:record_processor_id|benchmark_phase|x_correlation_id|request_start_ns)"\s*:')
_LATER_PHASE = re.compile(r'"profiling_index"\s*:\s*[1-9]')

Value = TypeVar("Value")
_Time = Annotated[float, msgspec.Meta(ge=0, le=1e18)]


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
    keys, header = first_keys(file).names, header_names(file)
    if "aiperf_version" in keys or ("input_config" in keys and keys & {"error_summary", "timeslices"}):
        return True
    by_metric = header[:1] == ["metric"] and ("avg" in header or header[1:] == ["value"])
    return (by_metric or header[:1] == ["timeslice"]) and "request" in file.head.lower()


def _recognises(file: File) -> bool:
    keys = first_keys(file).names
    is_record = "metadata" in keys and bool(keys & {"metrics", "start_perf_ns"} and _OWN_METADATA.search(file.head))
    return is_record or _is_summary(file)


def _read(file: File) -> Iterator[Row]:
    if _is_summary(file):
        raise only_summary(file, _GIVE_RECORDS)
    if "metrics" not in first_keys(file).names:
        raise OnlySummary(f"{file.name}: holds raw replies and no timings of requests; {_GIVE_RECORDS}")
    several_runs = "profiling_index" in file.head and any(
        _LATER_PHASE.search(line) for _, line in file.lines(MAX_DOCUMENT_CHARS)
    )
    results, warm_up = Results(file), 0
    for where, item in json_items(file):
        with skipping(file, where):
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


READER = Reader("AIPerf", _recognises, _read)
