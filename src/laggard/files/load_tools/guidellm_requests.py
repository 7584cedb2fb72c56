"""Reads one request of a guidellm report, in any of its three layouts."""

import re
from typing import Annotated, Any

import msgspec

from laggard.files.label import label
from laggard.files.load_tools.failures import note_failure
from laggard.files.load_tools.results import Count, EpochSeconds, Seconds, Timing, measured_ns, ns, shaped
from laggard.records.rows import Outcome, Request
from laggard.runtime.codec import BadRow

_MODEL = re.compile(r"""["']model["']: ?["']([^"']+)""")  # In JSON or in a Python repr.
_Moment = Annotated[float, msgspec.Meta(ge=-1, le=1e10)]  # Up to 0.3, -1 means that it never came.


class _Timings(msgspec.Struct):
    request_start: EpochSeconds | None = None
    first_token_iteration: _Moment | None = None
    request_end: EpochSeconds | None = None
    resolve_end: EpochSeconds | None = None


class _Info(msgspec.Struct):
    timings: _Timings | None = None
    error: str | None = None


class _Usage(msgspec.Struct):
    cached_tokens: Count | None = None


class _Stats(msgspec.Struct):
    request_id: object = None
    prompt_tokens: Count | None = None
    output_tokens: Count | None = None
    # From 0.4.
    response_id: object = None
    request_args: object = None
    request_start_time: EpochSeconds | None = None
    request_end_time: EpochSeconds | None = None
    info: _Info | None = None
    input_metrics: _Usage | None = None
    # 0.2 and 0.3.
    start_time: EpochSeconds | None = None
    end_time: EpochSeconds | None = None
    first_token_time: _Moment | None = None
    error: str | None = None


class _Gaps(msgspec.Struct):
    data: list[Seconds] = []


class _FirstResult(msgspec.Struct):
    start_time: EpochSeconds
    end_time: EpochSeconds
    first_token_time: Seconds | None = None  # A duration, where later versions have a moment.
    decode_times: _Gaps | None = None
    prompt_token_count: Count | None = None
    output_token_count: Count | None = None


def read_request(item: Any, outcome: Outcome) -> tuple[Request, Timing]:
    stats = shaped(item, _Stats)
    info = stats.info or _Info()
    timings = info.timings or _Timings()
    end = stats.request_end_time or stats.end_time or timings.request_end or timings.resolve_end
    start = stats.request_start_time or stats.start_time or timings.request_start
    if outcome != "completed":
        start = start or end  # It was never sent.
    if start is None or end is None or (outcome == "completed" and start == end):
        raise BadRow("it has no start or no end")
    first = timings.first_token_iteration or stats.first_token_time
    timing = Timing(ns(end) - ns(start), ns(first) - ns(start) if first and first > 0 else None)
    model = _MODEL.search(stats.request_args) if isinstance(stats.request_args, str) else None
    request = Request(
        label(stats.response_id or stats.request_id),
        ns(start),
        0,
        outcome,
        model=label(model and model[1]),
        prompt_tokens=stats.prompt_tokens,
        # For a request that was cut short, 0.3 writes the number that was asked for.
        output_tokens=stats.output_tokens if outcome == "completed" else None,
        cached_tokens=stats.input_metrics.cached_tokens if stats.input_metrics else None,
    )
    if outcome == "failed":
        note_failure(request, info.error or stats.error or "")
    return request, timing


def read_first_layout(item: Any, outcome: Outcome, saved_ns: int) -> tuple[Request, Timing]:
    """Version 0.1 keeps single gaps, and no times of a failure."""
    if outcome == "failed":
        request = Request("", saved_ns, 0, clock="none")
        note_failure(request, str(item.get("message")) if isinstance(item, dict) else "")
        return request, Timing(None)
    result = shaped(item, _FirstResult)
    start_ns, gaps = ns(result.start_time), result.decode_times or _Gaps()
    request = Request("", start_ns, 0, prompt_tokens=result.prompt_token_count, output_tokens=result.output_token_count)
    e2e_ns = ns(result.end_time) - start_ns
    return request, Timing(e2e_ns, measured_ns(result.first_token_time), [ns(gap) for gap in gaps.data])
