"""One request and its response. Each piece is forwarded first, and shown to the call's timer after."""

import re
from http import HTTPStatus
from time import monotonic_ns
from typing import Protocol

from httptools import HttpResponseParser

from laggard.proxy.calls import Calls, Ending
from laggard.proxy.messages import (
    CLOSE,
    WEBSOCKET,
    BadMessage,
    Body,
    Chunked,
    HeadReader,
    RequestHead,
    ResponseHead,
    Sized,
    UntilClose,
    error_response,
    request_body,
    response_body,
)
from laggard.proxy.upstream import Pool, UpstreamWriter

MAX_TEMPLATE_BYTES = 2048
MAX_TEMPLATE_SIZES = 32
_STRING = rb'(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})++'  # Within its quotes, and not empty.
_string_at, _is_string = re.compile(_STRING).match, re.compile(_STRING).fullmatch
# Of these fields, the dialects ask only whether they are empty.
_find_text = re.compile(rb'"(?:content|text|reasoning|reasoning_content|thinking)": ?"(%b)"' % _STRING).search

_IDEMPOTENT = (b"GET", b"HEAD", b"OPTIONS", b"PUT", b"DELETE")


class ChunkTemplate:
    """The bytes around one chunk's text. Most chunks differ from the last only in that, and need no parsing."""

    __slots__ = ("_after", "_before", "_heads")

    def __init__(self, before: bytes, after: bytes) -> None:
        self._before, self._after = before, after
        self._heads: dict[int, bytes] = {}  # By the size of a whole chunk: all that comes before its text.

    def count(self, data: bytes) -> int:
        """How many chunks `data` holds, if all are whole and fit the template. Otherwise 0."""
        after, size = self._after, len(data)
        head = self._heads.get(size)
        if head and data.startswith(head) and data.endswith(after) and _is_string(data, len(head), size - len(after)):
            return 1
        before, at, chunks = self._before, 0, 0
        while at < size:
            start = data.find(b"\n", at) + 1
            if not (text := _string_at(data, start + len(before))) or not data.startswith(after, text.end()):
                return 0
            end = text.end() + len(after)
            if not data.startswith(b"%x\r\n%b" % (end - start - 2, before), at):
                return 0
            at, chunks = end, chunks + 1
        if chunks == 1 and len(self._heads) < MAX_TEMPLATE_SIZES:
            self._heads[size] = data[: start + len(before)]
        return chunks


def template_of(data: bytes) -> ChunkTemplate | None:
    """None unless `data` is one whole chunk that has text."""
    if len(data) > MAX_TEMPLATE_BYTES or not (text := _find_text(data)):
        return None
    template = ChunkTemplate(data[data.find(b"\n") + 1 : text.start(1)], data[text.end(1) :])
    return template if template.count(data) == 1 else None


class ClientSide(Protocol):
    congested: bool
    draining: bool

    def write(self, data: bytes) -> None: ...
    def advance(self) -> None: ...
    def close(self) -> None: ...
    def exchange_over(self) -> None: ...


class Exchange:
    def __init__(self, client: ClientSide, request: RequestHead, start_ns: int, pool: Pool, calls: Calls) -> None:
        self._client, self._request, self._upload = client, request, request_body(request)
        target = pool.address.target(request.target)
        upgrade = WEBSOCKET if request.upgrades_to_websocket else ()
        first_line = b"%b %b HTTP/1.1" % (request.method, target)
        self._unsent_head = request.for_next_hop(first_line, {b"host": pool.address.host_line}, *upgrade)
        self._timer = calls.begin(request, target, start_ns)
        self._reader = HeadReader(HttpResponseParser)
        self._response: ResponseHead | None = None
        self._download: Body = UntilClose()
        self._keeps_client = self._unchunks = self._over = False
        self._ending: Ending | None = None
        self._template: ChunkTemplate | None = None
        self._end_ns = 0
        body_bytes = self._upload.size if isinstance(self._upload, Sized) else 0
        self._delivery = UpstreamWriter(pool, self, body_bytes)

    @property
    def uploading(self) -> bool:
        return not self._upload.done

    @property
    def upload_blocked(self) -> bool:
        return self._delivery.congested

    @property
    def is_tunnel(self) -> bool:
        return isinstance(self._upload, UntilClose)

    def from_client(self, data: bytes) -> bytes:
        """Returns what belongs to the next request."""
        try:
            raw, payload, rest = self._upload.feed(data)
        except BadMessage as error:
            self._upload = Sized(0)
            self.fail("malformed", error.status, f"the request is refused: {error}")
            return b""
        self._delivery.send(self._unsent_head + raw)
        self._unsent_head = b""
        if self._timer:
            self._timer.uploaded(payload, self._upload.done)
        self._finish_if_over()
        return rest

    def from_upstream(self, data: bytes) -> None:
        now_ns = monotonic_ns()
        if self._template and self._timer and (chunks := self._template.count(data)):
            self._client.write(data)
            self._timer.output_again(chunks, now_ns)
            return
        before = self._outputs()
        self._read(data, now_ns)
        # It began and ended between events, so one like it would again add one output and change nothing else.
        self._template = template_of(data) if before is not None and self._outputs() == before + 1 else None

    def _outputs(self) -> int | None:
        as_it_came = isinstance(self._download, Chunked) and self._download.between_chunks and not self._unchunks
        return self._timer.outputs if as_it_came and self._timer else None

    def _read(self, data: bytes, now_ns: int) -> None:
        head = b""
        try:
            if self._response is None:
                self._delivery.answered()
                head, data = self._read_heads(data)
            raw, payload, surplus = self._download.feed(data)
        except BadMessage as error:
            self._response = None if head else self._response
            self.fail("malformed", HTTPStatus.BAD_GATEWAY, f"the upstream's response is refused: {error}")
            return
        self._client.write(head + (payload if self._unchunks else raw))
        if self._response is None:
            return
        if self._timer:
            if head:
                self._timer.answered(self._response)
            self._timer.downloaded(payload, now_ns)
        if self._download.done:
            if self._response.keeps_alive and self._upload.done and not surplus:
                self._delivery.keep(self._response.text(b"keep-alive"))
            self._end("whole", now_ns)
        elif head and self.is_tunnel:
            self._client.advance()

    def upstream_flow_changed(self) -> None:
        self._client.advance()

    def upstream_closed(self, cleanly: bool, unread: bool) -> None:
        if self._delivery.can_resend and (unread or self._request.method in _IDEMPOTENT):
            self._delivery.reconnect(self)
        elif cleanly and self._response and isinstance(self._download, UntilClose):
            self._end("whole", monotonic_ns())
        else:
            self.fail("cut", HTTPStatus.BAD_GATEWAY, "the upstream closed the connection without an answer")

    def client_congested(self, congested: bool) -> None:
        now_ns = monotonic_ns()
        self._delivery.hold(congested)
        if self._timer:
            self._timer.client_congested(congested, now_ns)
        if self._ending and not congested:
            self._end_ns = now_ns
            self._finish_if_over()

    def client_gone(self) -> None:
        self._delivery.close(flush=self.is_tunnel)
        if self._client.congested and self._ending in (None, "whole"):
            self._ending, self._end_ns = "undelivered", monotonic_ns()
        elif self._ending is None:
            self._ending, self._end_ns = "hung up", monotonic_ns()
        self._finish(self._ending)

    def fail(self, ending: Ending, status: int, message: str) -> None:
        """Once a response has begun, closing is the only way to tell the client."""
        if self._ending:
            self._finish_if_over()
            return
        self._keeps_client = False
        if self._response is None:
            self._client.write(error_response(status, message, with_body=self._request.method != b"HEAD"))
            if self._timer:
                self._timer.status = int(status)
        self._end(ending, monotonic_ns())

    def upstream_unreachable(self, message: str) -> None:
        self.fail("unreachable", HTTPStatus.BAD_GATEWAY, message)

    def _read_heads(self, data: bytes) -> tuple[bytes, bytes]:
        """Passes interim responses on. Returns the final head as the client gets it, and what follows."""
        while True:
            raw, data = self._reader.feed(data)
            if not raw:
                return b"", b""
            response = ResponseHead(raw)
            if response.status == HTTPStatus.SWITCHING_PROTOCOLS:
                if not self._request.upgrades_to_websocket:
                    raise BadMessage("it switches protocols unasked")
                self._response, self._upload = response, UntilClose()
                return raw, data
            if response.status >= HTTPStatus.OK:
                return self._begin_response(response), data
            self._reader = HeadReader(HttpResponseParser)
            if not self._request.old_version:
                self._client.write(response.for_next_hop(response.status_line, {}))

    def _begin_response(self, response: ResponseHead) -> bytes:
        self._download, self._response = response_body(response, self._request.method), response
        self._unchunks = self._request.old_version and isinstance(self._download, Chunked)
        # After an early answer, a client may send the rest of its body or not.
        self._keeps_client = self._request.keeps_alive and self._upload.done and not self._client.draining
        self._keeps_client &= not isinstance(self._download, UntilClose)
        replace = {b"transfer-encoding": b""} if self._request.old_version else {}
        closing = () if self._keeps_client else (CLOSE,)
        return response.for_next_hop(response.status_line, replace, *closing)

    def _end(self, ending: Ending, now_ns: int) -> None:
        self._ending, self._end_ns = ending, now_ns
        self._delivery.close()
        if not self._keeps_client:
            self._client.close()
        self._finish_if_over()

    def _finish_if_over(self) -> None:
        """It waits for the rest of an early-answered request, which names the model and identifies a retry."""
        if self._ending and not self._client.congested and (self._upload.done or not self._timer):
            self._finish(self._ending)

    def _finish(self, ending: Ending) -> None:
        if not self._over:
            self._over = True
            if self._timer:
                self._timer.end(ending, self._end_ns)
            self._client.exchange_over()
