"""Reads llmperf's `*_individual_responses.json`, which has durations and no clock."""

from collections.abc import Iterator
from typing import Annotated

import msgspec

from laggard.files.file import File, Reader, Row
from laggard.files.json_values import first_keys, json_items
from laggard.files.load_tools.results import Count, Results, Seconds, Timing, measured_ns, note_failure, shaped
from laggard.records.rows import Request
from laggard.runtime.codec import BadRow


class _Response(msgspec.Struct):
    end_to_end_latency_s: Seconds | None = None
    ttft_s: Seconds | None = None
    number_input_tokens: Count | None = None
    number_output_tokens: Count | None = None
    error_code: Annotated[float, msgspec.Meta(ge=-1e6, le=1e6)] | str | None = None  # The API's own can be a word.
    error_msg: object = None


def _recognises(file: File) -> bool:
    return {"end_to_end_latency_s", "number_output_tokens", "error_code"} <= first_keys(file).names


def _read(file: File) -> Iterator[Row]:
    results = Results(file)
    for where, item in json_items(file):
        with file.skipping(where):
            response = shaped(item, _Response)
            timing = Timing(measured_ns(response.end_to_end_latency_s), measured_ns(response.ttft_s))
            request = _request(response, file.saved_ns)
            if request.outcome == "completed" and timing.e2e_ns is None:
                raise BadRow("it has no error and no `end_to_end_latency_s`")
            yield from results.rows(request, timing)


def _request(response: _Response, saved_ns: int) -> Request:
    request = Request("", saved_ns, 0, clock="none", prompt_tokens=response.number_input_tokens)
    code = response.error_code
    if code is None:
        request.output_tokens = response.number_output_tokens
    else:
        if isinstance(code, str):
            code = int(code) if len(code) == 3 and code.isdecimal() else None
        note_failure(request, str(response.error_msg), code)
    return request


READER = Reader("llmperf", _recognises, _read)
