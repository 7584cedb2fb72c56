"""Reads the `profile_export.json` of perf_analyzer and GenAI-Perf. Each experiment is a run."""

import re
from collections.abc import Iterator
from itertools import pairwise, zip_longest
from typing import Any

import msgspec

from laggard.files.file import File, Reader, Row
from laggard.files.json_values import first_keys, json_items
from laggard.files.load_tools.results import EpochNs, Results, Timing, note_failure, shaped
from laggard.files.runs import run_name
from laggard.records.rows import RUN, Request
from laggard.runtime.codec import BadRow

_WHOLE_EVENTS = re.compile(r"\s*(:.*|data:.*[}\]])?\s*", re.DOTALL)
_OUTPUT = re.compile(r'"(content|text|text_output|reasoning|reasoning_content|arguments)"\s*:\s*"[^"]')
_ERROR = re.compile(r'^\s*(event: *error|(data:)?\s*\{\s*("error"\s*:\s*[{"]|"object"\s*:\s*"error"))', re.MULTILINE)
_USAGE = re.compile(r'"(prompt|completion)_tokens"\s*:\s*(\d{1,9})\b')


class _Request(msgspec.Struct):
    timestamp: EpochNs
    response_timestamps: list[EpochNs] = []
    response_outputs: list[dict[str, Any]] = []


class _Experiment(msgspec.Struct):
    requests: list[Any]
    experiment: dict[str, Any] = {}


class _Export(msgspec.Struct):
    experiments: list[_Experiment]
    service_kind: str = ""


def _recognises(file: File) -> bool:
    return "experiments" in first_keys(file).names and bool(
        re.search('"re(sponse_timestamps|quest_inputs)"', file.head)
    )


def _read(file: File) -> Iterator[Row]:
    try:
        exports = [shaped(item, _Export) for _, item in json_items(file)]
    except BadRow as why:
        raise file.refusal(f"not a whole export of perf_analyzer ({why}); save it again") from None
    runs, results = [(export, run) for export in exports for run in export.experiments], Results(file)
    for position, (export, run) in enumerate(runs):
        name = run_name(position, {str(run.experiment.get("mode")): run.experiment.get("value")})
        for number, item in enumerate(run.requests, 1):
            with file.skipping(f"experiment {position}, request {number}"):
                request, timing = _measured(shaped(item, _Request))
                request.labels = {RUN: name} if len(runs) > 1 else {}
                request.engine = "triton" if export.service_kind.startswith("triton") else ""
                yield from results.rows(request, timing)


def _measured(sent: _Request) -> tuple[Request, Timing]:
    """As in GenAI-Perf, an event without output, such as the role or `[DONE]`, is no chunk."""
    request = Request("", int(sent.timestamp), 0)
    times = [int(t_ns) - request.start_ns for t_ns in sent.response_timestamps]
    texts = [str(output.get("response", "?")) for output in sent.response_outputs[: len(times)]]
    if not times or any(map(_ERROR.search, texts)):
        note_failure(request, "")
        return request, Timing(times[-1] if times else None)
    usage = {kind: int(count) for kind, count in _USAGE.findall("".join(texts[-3:]))}
    request.prompt_tokens, request.output_tokens = usage.get("prompt"), usage.get("completion")
    pairs = zip_longest(times, texts)
    chunks = [ns for ns, text in pairs if text is None or _OUTPUT.search(text) or not _WHOLE_EVENTS.fullmatch(text)]
    if not chunks or len(times) == 1:
        return request, Timing(times[-1])
    return request, Timing(chunks[-1], chunks[0], [later - earlier for earlier, later in pairwise(chunks)])


READER = Reader("perf_analyzer", _recognises, _read)
