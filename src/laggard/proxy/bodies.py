"""Finds where a body ends, to the byte."""

import re
from http import HTTPStatus

from laggard.proxy.heads import MAX_HEAD_BYTES, BadMessage, Head, RequestHead, ResponseHead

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
