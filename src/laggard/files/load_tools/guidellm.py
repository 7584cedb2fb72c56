"""Reads guidellm's `benchmarks.json`, in any of its three layouts. Each benchmark of a sweep is a run."""

import re
from collections.abc import Iterator
from math import inf
from typing import Annotated, Any

import msgspec

from laggard.files.file import File, Reader, Row
from laggard.files.json_values import first_keys, json_items
from laggard.files.load_tools.results import (
    Count,
    EpochSeconds,
    Results,
    Seconds,
    Timing,
    header_names,
    measured_ns,
    note_failure,
    ns,
    shaped,
)
from laggard.files.tables.table import label
from laggard.records.own_figures import OnlySummary
from laggard.records.rows import RUN, Outcome, Request
from laggard.runtime.codec import BadRow
from laggard.runtime.units import several

_KEEP_REQUESTS = "run guidellm without --sample-requests (--output-sampling up to 0.3, sample_size from 0.7)"
_OWN_WORDS = re.compile(
    r'"(?:generative_\w+|guidellm_version|request_totals|requests_made|decode_times|concurrencies)"'
)
_OUTCOMES: dict[str, Outcome] = {"successful": "completed", "errored": "failed", "incomplete": "cancelled"}
_FIRST_OUTCOMES: dict[str, Outcome] = {"results": "completed", "errors": "failed"}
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


def _read_request(item: Any, outcome: Outcome) -> tuple[Request, Timing]:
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


def _read_first_layout(item: Any, outcome: Outcome, saved_ns: int) -> tuple[Request, Timing]:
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


def _is_table(file: File) -> bool:
    header = header_names(file)
    return header[:1] == ["run info"] or header[:4] == ["type", "run id", "id", "name"]


def _recognises(file: File) -> bool:
    keys = first_keys(file)
    is_report = "benchmarks" in keys.names or (not keys.whole and keys.names & {"metadata", "args", "config"})
    return bool(is_report and _OWN_WORDS.search(file.head)) or _is_table(file)


def _read(file: File) -> Iterator[Row]:
    if _is_table(file):
        raise OnlySummary(file.name, "give the benchmarks.json that guidellm writes")
    benchmarks = [benchmark for _, report in json_items(file) for benchmark in _benchmarks(report)]
    results = Results(file)
    for position, benchmark in enumerate(benchmarks):
        name = _name(position, benchmark) if len(benchmarks) > 1 else ""
        model = label(_at(benchmark, "worker", "backend_model") or _at(benchmark, "config", "backend", "model"))
        for request, timing in _measured(file, benchmark, name):
            request.model = model = model or request.model
            if name:
                request.labels[RUN] = name
            yield from results.rows(request, timing)
    if not results.count and not file.skipped and any(map(_total, benchmarks)):
        file.notes.clear()
        raise OnlySummary(file.name, _KEEP_REQUESTS)


def _at(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _list_at(value: Any, *path: str) -> list[Any]:
    return found if isinstance(found := _at(value, *path), list) else []


def _number_at(value: Any, *path: str) -> float:
    """0 where there is none."""
    return found if isinstance(found := _at(value, *path), int | float) and 0 < found < 1e12 else 0


def _benchmarks(report: Any) -> Iterator[Any]:
    for benchmark in _list_at(report, "benchmarks"):
        yield from _list_at(benchmark, "benchmarks") or [benchmark]  # 0.1 nests them.


def _name(position: int, benchmark: Any) -> str:
    strategy = _at(benchmark, "config", "strategy") or _at(benchmark, "args", "strategy") or benchmark
    parts = [str(position), label(_at(strategy, "mode") or _at(strategy, "type_"))[:40]]
    if rate := _number_at(strategy, "rate"):
        parts.append(f"{rate:.2f}/s")
    if streams := _number_at(strategy, "streams"):
        parts.append(f"{streams:.0f}")
    return " ".join(filter(None, parts))


def _total(benchmark: Any) -> int:
    """The requests behind the benchmark's own figures."""
    totals = _at(benchmark, "metrics", "request_totals") or _at(benchmark, "request_totals")
    return int(sum(_number_at(totals, status) for status in _OUTCOMES))


def _measured(file: File, benchmark: Any, name: str) -> list[tuple[Request, Timing]]:
    """guidellm counts a request that overlaps the time between warm-up and cool-down."""
    from_ns, to_ns = _number_at(benchmark, "start_time") * 1e9, (_number_at(benchmark, "end_time") or inf) * 1e9
    requests = list(_requests(file, benchmark, f"run {name}, " if name else ""))
    kept = [pair for pair in requests if from_ns - pair[1].length_ns <= pair[0].start_ns <= to_ns]
    about, total = f"Run {name}: " if name else "", _total(benchmark)
    made = _number_at(benchmark, "run_stats", "requests_made", "total")  # Up to 0.3 the lists lack them already.
    if (left_out := max(len(requests) - len(kept), int(made) - total)) > 0:
        file.notes.append(f"{about}Left out {several(left_out, 'request')} of warm-up or cool-down.")
    listed = sum(len(_list_at(benchmark, "requests", status)) for status in _OUTCOMES) - len(requests) + len(kept)
    if listed < total:
        file.notes.append(
            f"{about}The file keeps a sample: {listed:,} of {several(total, 'request')}. "
            f"Counts and percentiles are the sample's. For all, {_KEEP_REQUESTS}."
        )
    return kept


def _requests(file: File, benchmark: Any, where: str) -> Iterator[tuple[Request, Timing]]:
    for status, outcome in _OUTCOMES.items():
        for number, item in enumerate(_list_at(benchmark, "requests", status), 1):
            with file.skipping(f"{where}{status} request {number}"):
                yield _read_request(item, outcome)
    for key, outcome in _FIRST_OUTCOMES.items():
        for number, item in enumerate(_list_at(benchmark, key), 1):
            with file.skipping(f"{where}item {number} of {key}"):
                yield _read_first_layout(item, outcome, file.saved_ns)


READER = Reader("guidellm", _recognises, _read)
