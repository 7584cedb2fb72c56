"""How rows map to a recording's lines, in both directions."""

import dataclasses
from collections.abc import Callable
from functools import cache
from typing import Any

import msgspec

from laggard.records.batches import Batch, Work
from laggard.records.chunks import note_chunk_sizes
from laggard.records.latency import note_chunks
from laggard.records.rows import INSTANTS, TABLES, RankStep, Request, Step, Trace, Wait
from laggard.runtime.codec import BadRow, Count, Label, checked

FORMAT = 1
RECORDED_BY = "laggard"  # In an export's meta.json, before the version.
ENGINE_FACTS = ("engine", "version", "model", "device")  # The fields of a process that meta.json has too.
# What lies outside an export's range is there only as evidence. Such requests have a file, and other lines a key.
CONTEXT_REQUESTS, CONTEXT = "context_requests", "context"
Line = dict[str, Any]
Rename = Callable[[str], str]

# Tables whose lines are just their rows.
PLAIN_TABLES = tuple(name for name in TABLES if name not in ("requests", "running", "traces", "steps"))

# In a file a point in time has no suffix; a duration keeps its `_ns`.
_INSTANTS = {
    name: name.removesuffix("_ns") for name in (*INSTANTS, "t_ns", "started_ns", "scheduled_ns", "executed_ns")
}
_FIELDS = {name: field for field, name in _INSTANTS.items()}
_EARLIEST_NS = 10**17  # 1973. Anything less is in another unit.
_OUTCOMES = {"abort": "cancelled", "error": "failed"}
_STEP_MEMBERS = ("full", "join_ids", "join_prefill", "join_decode", "join_context", "leaves", "silent")


def to_line(row: Any) -> Line:
    """Numbers stay, as null when unmeasured; empty labels and lists are left out."""
    values = ((field.name, getattr(row, field.name)) for field in dataclasses.fields(row))
    return {_INSTANTS.get(name, name): value for name, value in values if value not in ("", [], {})}


def from_line(row_type: Any, line: Line, replica: str) -> Any:
    values = {_FIELDS.get(key, key): value for key, value in line.items() if value is not None}
    for field in _instants_of(row_type) & values.keys():
        _check_instant(_INSTANTS[field], values[field])
    values.setdefault("replica", replica)
    try:
        row = checked(row_type, values)
    except BadRow as error:
        message = str(error).replace("`$.", "`")
        for field, name in _INSTANTS.items():
            message = message.replace(f"`{field}`", f"`{name}`")
        raise BadRow(message) from None
    if isinstance(row, RankStep) and "step_ns" not in line:
        row.step_ns = row.end_ns - row.start_ns
    return row


@cache
def _instants_of(row_type: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(row_type)} & _INSTANTS.keys()


def _check_instant(name: str, value: Any) -> None:
    if type(value) is not int or value < _EARLIEST_NS:
        raise BadRow(f"`{name}` is {str(value)[:40]!r}, not whole epoch nanoseconds")


def request_to_line(request: Request, trace: Trace | None) -> Line:
    line = to_line(request)
    start, end = line.pop("start"), line.pop("end")
    client = line.pop("observer") == "client"
    line |= {"client_send": start, "client_done": end} if client else {"arrival": start, "server_done": end}
    if not client and request.arrival_ns != start:
        line["frontend_arrival"] = request.arrival_ns
    if len(request.engine_ids) == 1:
        line["engine_id"] = line.pop("engine_ids")[0]
    if trace:
        times = "token_times" if not trace.streamed else "client_chunks" if client else "server_chunks"
        line |= {times: trace.chunk_ns, "chunk_tokens": trace.chunk_tokens, "trace_reason": trace.reason}
    return line


def request_from_line(line: Line, model: str, replica: str, is_export: bool) -> tuple[Request, Trace | None]:
    given = {key: value for key, value in line.items() if value is not None}
    client = "client_done" in given
    chunks_key = next((key for key in ("client_chunks", "server_chunks", "token_times") if key in given), "")
    start = _first_of(given, "client_send", "arrival", "queued")
    end = _first_of(given, "client_done", "server_done", "frontend_done", "last_token")
    defaults = {
        "model": model,
        "outcome": _OUTCOMES.get(str(given.get("finish_reason")), "completed"),
        "engine_ids": [given["engine_id"]] if "engine_id" in given else [],
    }
    observed = {"start": start, "end": end, "observer": "client" if client else "server"}
    if not client and "frontend_arrival" in line:
        observed["arrival"] = line["frontend_arrival"]
    request: Request = from_line(Request, defaults | given | observed, replica)
    if not client and "server_done" not in given:
        request.frontend_done_ns = None  # It serves as the end, and nothing after it was measured.
    if not chunks_key:
        return request, None
    trace = checked(
        Trace,
        {
            "id": request.id,
            "end_ns": request.end_ns,
            "replica": request.replica,
            "reason": given.get("trace_reason", "file"),
            "streamed": chunks_key != "token_times",
            "chunk_ns": given[chunks_key],
            "chunk_tokens": given.get("chunk_tokens", []),
        },
    )
    if is_export and "first_chunk" in given:
        return request, trace
    if 0 in trace.chunk_tokens:  # A role or usage chunk is not output.
        trace.chunk_ns = [t for t, tokens in zip(trace.chunk_ns, trace.chunk_tokens, strict=True) if tokens]
        trace.chunk_tokens = [tokens for tokens in trace.chunk_tokens if tokens]
    if trace.chunk_ns and not request.start_ns <= trace.chunk_ns[0] <= trace.chunk_ns[-1] <= request.end_ns:
        raise BadRow(f"`{chunks_key}` lie outside the request's own time")
    note_chunks(request, trace.chunk_ns)
    if trace.streamed:
        note_chunk_sizes(request, trace.chunk_ns, trace.chunk_tokens)
    return request, trace


def _first_of(line: Line, *keys: str) -> Any:
    for key in keys:
        if key in line:
            _check_instant(key, line[key])
            return line[key]
    raise BadRow(f"it has none of {', '.join(f'`{key}`' for key in keys)}")


def step_to_line(step: Step, batch: Batch | None, rename: Rename) -> Line:
    """`rename` turns the scheduler's ids into the ids that the API gave."""
    line = {key: value for key, value in to_line(step).items() if key not in _STEP_MEMBERS}
    line["preempted"] = [rename(member) for member in step.preempted]
    if step.blocked:
        line["blocked"] = rename(step.blocked)
    if batch is None:
        return line | {"batch": None, "emitted": None}
    silent = set(step.silent)
    return line | {
        "batch": [{"id": rename(member), **work._asdict()} for member, work in batch.items()],
        "emitted": [rename(member) for member in batch if member not in silent],
    }


def renamed_wait(wait: Wait, rename: Rename) -> Wait:
    """It names its request as the steps do."""
    return dataclasses.replace(wait, sequence=rename(wait.sequence))


class _Member(msgspec.Struct, gc=False):
    id: Label
    prefill: Count = 0
    decode: Count = 0
    context: Count | None = None


class _Members(msgspec.Struct, gc=False):
    batch: list[_Member] | None = None
    emitted: list[Label] | None = None


def step_from_line(line: Line, replica: str, rename: Rename) -> tuple[Step, Batch | None]:
    step: Step = from_line(Step, {key: value for key, value in line.items() if key not in _STEP_MEMBERS}, replica)
    step.preempted = [rename(member) for member in step.preempted]
    step.blocked = step.blocked and rename(step.blocked)
    try:
        listed = msgspec.convert(line, _Members)
    except msgspec.ValidationError as error:
        raise BadRow(str(error).replace("`$.", "`")) from None
    if listed.batch is None:
        return step, None
    batch = {rename(each.id): Work(each.prefill, each.decode, each.context) for each in listed.batch}
    if listed.emitted is not None:
        emitted = {rename(member) for member in listed.emitted}
        step.silent = [member for member in batch if member not in emitted]
    return step, batch
