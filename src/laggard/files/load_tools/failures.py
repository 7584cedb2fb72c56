"""Names a failure from a load tool's error text, which may quote a prompt or a key and is never kept."""

import re
from http import HTTPStatus

from laggard.records.rows import Request

_STATUS_BY_PHRASE = {status.phrase: status.value for status in HTTPStatus if status >= 400}
_PHRASE = re.compile(f"({'|'.join(map(re.escape, _STATUS_BY_PHRASE))})(?:$|:)")  # aiohttp's `reason`.
_STATUS = re.compile(r"(?:Client|Server) error \\?'([45][0-9][0-9]) ")  # httpx.
_EXCEPTION = re.compile(r"^(?:\w{1,40}\.){0,8}([A-Z][A-Za-z]{0,50}(?:Error|Exception|Timeout))\b", re.MULTILINE)
_NO_OUTPUT = "Never received a valid chunk"  # vLLM's words for a stream that ended empty.


def note_failure(request: Request, text: str, code: float | None = None) -> None:
    """`code` is the tool's own, which may be an HTTP status."""
    request.outcome = "failed"
    if code is not None and 400 <= code <= 599:
        request.http_status = int(code)
    elif phrase := _PHRASE.match(text):
        request.http_status = _STATUS_BY_PHRASE[phrase[1]]
    elif status := _STATUS.search(text):
        request.http_status = int(status[1])
    if raised := _EXCEPTION.findall(text):
        request.finish_reason = raised[-1]  # A traceback ends with the one that was caught.
    elif text.startswith(_NO_OUTPUT):
        request.finish_reason = "no output"
    else:
        request.finish_reason = f"error {code:g}" if code and request.http_status is None else "error"
