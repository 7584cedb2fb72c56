"""HTTP/1 messages. httptools checks a head, and its lines and its body are then passed on as they came."""

import contextlib
import json
import re
from http import HTTPStatus

import httptools

MAX_HEAD_BYTES = 64 << 10
CLOSE = b"Connection: close"
WEBSOCKET = (b"Connection: Upgrade", b"Upgrade: websocket")
_BLANK_LINE = re.compile(rb"\n\r?\n")
_HOP_BY_HOP = frozenset({b"connection", b"keep-alive", b"proxy-connection", b"te", b"upgrade"})
# Were `Connection` allowed to remove these, the next hop would take a body for a new message.
_NEVER_BY_HOP = frozenset({b"content-length", b"transfer-encoding", b"host"})


class BadMessage(Exception):
    def __init__(self, reason: str, status: int = HTTPStatus.BAD_REQUEST) -> None:
        super().__init__(reason)
        self.status = status


class Head:
    def __init__(self, raw: bytes) -> None:
        self.first_line, *lines = raw.split(b"\r\n")[:-2]
        self._lines: list[tuple[bytes, bytes]] = []
        self.values: dict[bytes, list[bytes]] = {}  # By lower-case name.
        for line in lines:
            name, _, value = line.partition(b":")
            if not name or name != name.strip():
                raise BadMessage("a header is folded, or has a space around its name")
            self._lines.append((name := name.lower(), line))
            self.values.setdefault(name, []).append(value.strip())

    def text(self, name: bytes) -> str:
        return self.values[name][0].decode(errors="replace") if name in self.values else ""

    def tokens(self, name: bytes) -> list[bytes]:
        return [token.strip() for value in self.values.get(name, ()) for token in value.lower().split(b",")]

    @property
    def upgrades_to_websocket(self) -> bool:
        """No other upgrade is passed on: after `h2c`, calls would go by untimed."""
        return self.tokens(b"upgrade") == [b"websocket"] and b"upgrade" in self.tokens(b"connection")

    def for_next_hop(self, first_line: bytes, replace: dict[bytes, bytes], *more: bytes) -> bytes:
        """`replace` has whole lines by lower-case name; an empty one removes that header."""
        dropped = _HOP_BY_HOP.union(self.tokens(b"connection")) - _NEVER_BY_HOP
        kept = [replace.get(name, line) for name, line in self._lines if name not in dropped]
        absent = [line for name, line in replace.items() if name not in self.values]
        return b"\r\n".join([first_line, *filter(None, absent + kept), *more, b"\r\n"])


class RequestHead(Head):
    def __init__(self, raw: bytes) -> None:
        super().__init__(raw)
        words = self.first_line.split(b" ")
        if len(words) != 3 or words[2] not in (b"HTTP/1.0", b"HTTP/1.1"):
            raise BadMessage("only HTTP/1.0 and HTTP/1.1 are spoken here")
        self.method, self.old_version = words[0], words[2] == b"HTTP/1.0"
        if self.method == b"CONNECT":
            raise BadMessage("this proxy goes only to its upstream; use it as the base URL", HTTPStatus.NOT_IMPLEMENTED)
        if len(self.values.get(b"host", ())) > 1:
            raise BadMessage("there are several Host headers")
        self.target = _without_authority(words[1])
        self.keeps_alive = not self.old_version and b"close" not in self.tokens(b"connection")


class ResponseHead(Head):
    def __init__(self, raw: bytes) -> None:
        super().__init__(raw)
        if not (found := re.match(rb"HTTP/1\.([01]) +([1-9]\d\d)", self.first_line)):
            raise BadMessage("it is not HTTP/1.0 or HTTP/1.1")
        self.status, self.status_line = int(found[2]), b"HTTP/1.1 " + self.first_line[found.start(2) :]
        self.keeps_alive = found[1] == b"1" and b"close" not in self.tokens(b"connection")


def _without_authority(target: bytes) -> bytes:
    if target.startswith(b"/") or target == b"*":
        return target
    if not (absolute := re.match(rb"(?i)https?://[^/?#]*/?", target)):
        raise BadMessage("the target is not a path")
    return b"/" + target[absolute.end() :]


class HeadReader:
    """Gathers one head."""

    def __init__(self, parser: type[httptools.HttpRequestParser | httptools.HttpResponseParser]) -> None:
        self._parser = parser(None)
        self._raw = bytearray()

    @property
    def begun(self) -> bool:
        return bool(self._raw)

    def feed(self, data: bytes) -> tuple[bytes, bytes]:
        """The head, empty until it is whole, and what follows it."""
        data, known = data if self._raw else data.lstrip(b"\r\n"), len(self._raw)
        self._raw += data[: MAX_HEAD_BYTES + 1 - known]
        blank = _BLANK_LINE.search(self._raw, max(0, known - 2))
        end = blank.end() if blank else len(self._raw)
        if end > MAX_HEAD_BYTES:
            too_large = HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE
            raise BadMessage(f"its headers are over {MAX_HEAD_BYTES >> 10} KiB", too_large)
        try:
            with contextlib.suppress(httptools.HttpParserUpgrade):
                self._parser.feed_data(data[: end - known])
        except httptools.HttpParserError as error:
            raise BadMessage(f"it is not valid HTTP ({error})") from None
        if not blank:
            return b"", b""
        raw = bytes(self._raw[:end])
        if raw.count(b"\n") != raw.count(b"\r\n"):
            raise BadMessage("a line does not end in CRLF")
        return raw, data[end - known :]


def error_response(status: int, message: str, with_body: bool = True) -> bytes:
    """In the shape that OpenAI's and Anthropic's clients both read."""
    error = {"message": f"laggard proxy: {message}", "type": "proxy_error", "code": status}
    body = json.dumps({"type": "error", "error": error}).encode()
    head = b"HTTP/1.1 %d %b\r\nContent-Type: application/json\r\nContent-Length: %d\r\n%b\r\n\r\n"
    return head % (status, HTTPStatus(status).phrase.encode(), len(body), CLOSE) + (body if with_body else b"")


MAX_LINE_BYTES = 8 << 10
_SIZE_LINE = re.compile(rb"([0-9a-fA-F]{1,16})[ \t]*(?:;[\t\x20-\x7e\x80-\xff]*)?\r\n")
_TRAILER_LINE = re.compile(rb"(?:[-!#$%&'*+.^`|~\w]+:[\t\x20-\x7e\x80-\xff]*)?\r\n")
_CRLF = re.compile(rb"\r\n")

# httptools does not tell where a body ends, which is needed to the byte to forward it unchanged.
Piece = tuple[bytes, bytes, bytes]  # The bytes to forward, their payload, and what lies beyond the body.


class UntilClose:
    done = False

    def feed(self, data: bytes) -> Piece:
        return data, data, b""


class Sized:
    def __init__(self, size: int) -> None:
        self.size = self._left = size
        self.done = not size

    def feed(self, data: bytes) -> Piece:
        mine = data[: self._left]
        self._left -= len(mine)
        self.done = not self._left
        return mine, mine, data[len(mine) :]


class Chunked:
    """A line of framing is held back until it is whole and valid, so the next hop cannot read it another way."""

    def __init__(self) -> None:
        self.done = False
        self._expected, self._held = _SIZE_LINE, b""
        self._left = self._trailer_bytes = 0

    @property
    def between_chunks(self) -> bool:
        return self._expected is _SIZE_LINE and not self._held

    def feed(self, data: bytes) -> Piece:
        data, self._held = self._held + data, b""
        payload, at, size = [], 0, len(data)
        while at < size and not self.done:
            if self._left:
                payload.append(part := data[at : at + self._left])
                at += len(part)
                self._left -= len(part)
            elif line := self._expected.match(data, at, at + MAX_LINE_BYTES):
                self._take(line)
                at = line.end()
            elif size - at < MAX_LINE_BYTES and data.find(b"\n", at) < 0:
                self._held = data[at:]
                break
            else:
                raise BadMessage("its chunks are malformed")
        return data[:at], b"".join(payload), data[at:] if self.done else b""

    def _take(self, line: re.Match[bytes]) -> None:
        if self._expected is _SIZE_LINE:
            self._left = int(line[1], 16)
            self._expected = _CRLF if self._left else _TRAILER_LINE
        elif self._expected is _CRLF:
            self._expected = _SIZE_LINE
        else:
            self.done = line[0] == b"\r\n"
            self._trailer_bytes += len(line[0])
            if self._trailer_bytes > MAX_HEAD_BYTES:
                raise BadMessage(f"its trailers are over {MAX_HEAD_BYTES >> 10} KiB")


Body = Sized | Chunked | UntilClose


def request_body(head: RequestHead) -> Body:
    size, codings = _content_length(head), head.tokens(b"transfer-encoding")
    if not codings:
        return Sized(size or 0)
    if codings != [b"chunked"] or head.old_version:
        raise BadMessage("the only Transfer-Encoding is `chunked`, in HTTP/1.1")
    return Chunked()


def response_body(head: ResponseHead, method: bytes) -> Body:
    if method == b"HEAD" or head.status in (HTTPStatus.NO_CONTENT, HTTPStatus.NOT_MODIFIED):
        return Sized(0)
    if (size := _content_length(head)) is not None:
        return Sized(size)
    return Chunked() if head.tokens(b"transfer-encoding")[-1:] == [b"chunked"] else UntilClose()


def _content_length(head: Head) -> int | None:
    if not (sizes := head.values.get(b"content-length")):
        return None
    if len(sizes) > 1 or not sizes[0].isdigit() or len(sizes[0]) > 18 or b"transfer-encoding" in head.values:
        raise BadMessage("its length is ambiguous")
    return int(sizes[0])
