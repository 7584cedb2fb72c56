"""Reads the results of `vllm bench serve`, its sweeps, the older `benchmark_serving.py`, and SGLang's benchmark."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from itertools import chain, islice
from math import isclose
from statistics import median_low
from typing import Any, NamedTuple

import msgspec

from laggard.files import summaries
from laggard.files.file import File, Reader, Row
from laggard.files.json_values import ObjectKeys, first_keys, json_items
from laggard.files.load_tools.results import (
    ClockSeconds,
    Count,
    Results,
    Seconds,
    Timing,
    measured_ns,
    note_failure,
    ns,
    shaped,
)
from laggard.files.runs import run_name
from laggard.files.tables import tools
from laggard.files.tables.table import label
from laggard.records.rows import RUN, Request
from laggard.runtime.codec import MAX_REQUEST_NS, BadRow
from laggard.runtime.units import duration, several

_SGLANG_KEYS = {"accept_length", "server_info", "total_output_tokens_retokenized", "median_e2e_latency_ms"}
# By the first word of a run's backend. `openai` and `vllm bench`'s other names for an API say nothing of the engine.
_BACKENDS = {"vllm": "vllm", "sglang": "sglang", "llama.cpp": "llama.cpp", "tgi": "tgi", "lmdeploy": "lmdeploy"}
_BACKENDS |= {"trt": "tensorrt-llm", "tensorrt": "tensorrt-llm", "deepspeed": "deepspeed-mii"}


class _Entry(msgspec.Struct):
    """One place in each of the run's lists."""

    ttfts: Seconds | None = None
    itls: list[Seconds] | None = None
    latencies: Seconds | None = None
    start_times: ClockSeconds | None = None
    input_lens: Count | None = None
    output_lens: Count | None = None
    cached_tokens: Count | None = None
    errors: str | None = None


class _Summary(msgspec.Struct):
    completed: Count | None = None
    median_ttft_ms: float | None = None
    p99_ttft_ms: float | None = None
    median_e2e_latency_ms: float | None = None


class BenchRequest(NamedTuple):
    where: str
    request: Request
    timing: Timing


_LISTS = _Entry.__struct_fields__


def _calls_of(file: File, run: dict[str, Any], name: str, notes: list[str]) -> list[BenchRequest]:
    """`name` is empty for a file's only run. What was assumed is added to `notes`."""
    try:
        summary = shaped(run, _Summary)
    except BadRow:
        summary = _Summary()
    streamed = _streamed(run, summary)
    calls = []
    for number, values in enumerate(_entries(file, run, name), 1):
        where = f"run {name}, request {number}" if name else f"request {number}"
        with file.skipping(where):
            entry = shaped(values, _Entry)
            calls.append(BenchRequest(where, _request(entry, run, name), _timing(entry, streamed)))
    _settle_outcomes(calls, summary)
    if not streamed:
        notes.append("Replies were not streamed, so the file's TTFT is read as end to end.")
    elif "latencies" not in run and any(call.timing.e2e_ns for call in calls if call.request.outcome == "completed"):
        notes.append("The file has no end times, so end to end is TTFT plus the gaps.")
    notes += _untimed_notes(calls, summary)
    return _placed(file, calls, _date_ns(file, run))


def _streamed(run: dict[str, Any], summary: _Summary) -> bool:
    """With `--disable-stream`, SGLang times the whole reply as its first token."""
    e2e_ms, ttft_ms, gaps = summary.median_e2e_latency_ms, summary.median_ttft_ms, run.get("itls")
    alike = e2e_ms and ttft_ms and isclose(e2e_ms, ttft_ms, rel_tol=0.01)
    many_tokens = isinstance(run.get("output_lens"), list) and any(n not in (0, 1) for n in run["output_lens"])
    return not (alike and many_tokens and isinstance(gaps, list) and not any(gaps))


def _entries(file: File, run: dict[str, Any], name: str) -> Iterator[dict[str, Any]]:
    lists = {key: run[key] for key in _LISTS if run.get(key) not in (None, [])}
    sizes = {key: len(values) if isinstance(values, list) else None for key, values in lists.items()}
    if None in sizes.values() or len(set(sizes.values())) > 1:
        found = ", ".join(f"{key} {'is no list' if size is None else size}" for key, size in sizes.items())
        raise file.refusal(f"the lists of run {name or 0} differ in length ({found}); save the result again")
    return (dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True))


def _request(entry: _Entry, run: dict[str, Any], name: str) -> Request:
    server = run.get("server_info")
    served = server.get("served_model_name") or server.get("model_path") if isinstance(server, dict) else None
    request = Request(
        "",
        ns(entry.start_times or 0),
        0,
        clock="relative" if entry.start_times else "none",
        replica=f"run {name}" if name else "",
        labels={RUN: name} if name else {},
        model=label(run.get("model_id") or served),
        prompt_tokens=entry.input_lens,
        output_tokens=entry.output_lens,
        cached_tokens=entry.cached_tokens,
    )
    if entry.errors:
        _fail(request, entry.errors)
    return request


def _fail(request: Request, text: str) -> None:
    note_failure(request, text)
    request.output_tokens = None  # The tools write 0, whatever had arrived.


def _timing(entry: _Entry, streamed: bool) -> Timing:
    ttft_ns, e2e_ns = measured_ns(entry.ttfts), measured_ns(entry.latencies)
    if ttft_ns is None or not streamed:
        return Timing(e2e_ns or ttft_ns)
    gaps_ns = [ns(gap) for gap in entry.itls or ()]
    if e2e_ns is None and (gaps_ns or entry.output_lens in (0, 1)):
        e2e_ns = ttft_ns + sum(gaps_ns)
    return Timing(e2e_ns, ttft_ns, gaps_ns)


def _settle_outcomes(calls: list[BenchRequest], summary: _Summary) -> None:
    """A failure's error text can be empty or unsaved. The run's count tells how many of the blank ones failed."""
    completed = [call for call in calls if call.request.outcome == "completed"]
    if summary.completed is not None and (surplus := len(completed) - summary.completed) > 0:
        for call in [call for call in completed if not call.timing.length_ns][-surplus:]:
            _fail(call.request, "")


def _untimed_notes(calls: list[BenchRequest], summary: _Summary) -> Iterator[str]:
    completed = [call.timing for call in calls if call.request.outcome == "completed"]
    if summary.completed is not None and len(completed) > summary.completed:
        yield f"The tool counts {summary.completed:,} as completed, but {len(completed):,} have times and no error."
    if blank := sum(not timing.length_ns for timing in completed):
        published = f", which gives it a median TTFT of {duration(ms)}" if (ms := summary.median_ttft_ms) else ""
        published += f" and a P99 of {duration(ms)}" if published and (ms := summary.p99_ttft_ms) else ""
        yield (
            f"{several(blank, 'request')} completed with no output and no times: counted, but in no percentile. "
            f"The tool takes each as 0 ms{published}."
        )
    if endless := sum(timing.e2e_ns is None and timing.ttft_ns is not None for timing in completed):
        requests = several(endless, "request")
        yield f"{requests} had several tokens but no gaps were saved: only the first token's time is known."


def _date_ns(file: File, run: dict[str, Any]) -> int:
    """vLLM writes the local time at which the run ended."""
    with suppress(ValueError):
        date = datetime.strptime(label(run.get("date")), "%Y%m%d-%H%M%S").replace(tzinfo=file.options.zone or UTC)
        if 2000 <= date.year <= 2190:
            return ns(date.timestamp())
    return file.saved_ns


def _placed(file: File, calls: list[BenchRequest], end_ns: int) -> list[BenchRequest]:
    """Moves the run from its monotonic clock to where it ends at `end_ns`."""
    middle_ns = median_low([call.request.start_ns for call in calls if call.request.clock == "relative"] or [0])
    kept = []
    for call in calls:
        if call.request.clock == "relative" and abs(call.request.start_ns - middle_ns) > MAX_REQUEST_NS:
            file.skip(call.where, "it starts weeks away from the rest of its run")
        else:
            kept.append(call)
    clocked = [call for call in kept if call.request.clock == "relative"]
    first_ns = min((call.request.start_ns for call in clocked), default=0)
    last_ns = max((call.request.start_ns + call.timing.length_ns for call in clocked), default=0)
    shift_ns = max(end_ns - last_ns, -first_ns)
    for call in kept:
        call.request.start_ns = call.request.start_ns + shift_ns if call.request.clock == "relative" else end_ns
    return kept


def _is_run(keys: ObjectKeys) -> bool:
    if keys.whole:
        has_lists = "ttfts" in keys.names and not keys.names.isdisjoint({"itls", "input_lens", "output_lens"})
        return has_lists or {"completed", "request_throughput"} <= keys.names
    return not keys.names.isdisjoint({*_LISTS, "generated_texts", "completed", "tokenizer_id"})


def _read_runs(tool: tools.Tool, file: File) -> Iterator[Row]:
    items = json_items(file)
    first = list(islice(items, 2))
    results, detailed = Results(file), False
    runs_by_note: dict[str, list[str]] = {}
    for position, (where, run) in enumerate(chain(first, items)):
        if not isinstance(run, dict):
            file.skip(where, "not a run")
            continue
        name = run_name(position, run) if len(first) > 1 else ""
        if run.get("ttfts") is None and run.get("latencies") is None:
            notes = [f"Left out, since it holds only a summary; {tool.detail}."]
        else:
            detailed, notes = True, []
            backend = label(run.get("backend") or run.get("endpoint_type"))
            # Only SGLang answers its benchmark's question for `server_info`.
            engine = _BACKENDS.get(backend.partition("-")[0], "sglang" if run.get("server_info") else "")
            for call in _calls_of(file, run, name, notes):
                call.request.engine = engine
                yield from results.rows(call.request, call.timing)
            if "ttfts" not in run and "output_throughput" in run:
                notes.append(f"Only end to end was saved. For first tokens and gaps, {tool.detail}.")
        for note in notes:
            runs_by_note.setdefault(note, []).append(str(position))
    if not detailed:
        raise summaries.of_json(file, tool)
    for note, runs in runs_by_note.items():
        about = f"Run{'s' if len(runs) > 1 else ''} {', '.join(runs)}: " if len(first) > 1 else ""
        file.notes.append(about + note)


def _is_sglang(file: File) -> bool:
    keys = first_keys(file)
    return not keys.names.isdisjoint(_SGLANG_KEYS) and (_is_run(keys) or not keys.whole)


def _is_vllm(file: File) -> bool:
    return _is_run(first_keys(file)) and not _is_sglang(file)


VLLM = Reader(tools.VLLM.name, _is_vllm, partial(_read_runs, tools.VLLM))
SGLANG = Reader(tools.SGLANG.name, _is_sglang, partial(_read_runs, tools.SGLANG))
