"""Reads bodies as they go by, within limits. A reader notes in `unread` what it cannot read, and never raises."""

import codecs
import hashlib
import json
import zlib
from contextlib import suppress
from typing import TypeVar

import msgspec

from laggard.proxy.dialects import Answer, RequestFields, Said
from laggard.proxy.messages import Head

MAX_HELD_BYTES = 16 << 20  # Of one JSON body, one event, or what one read unpacks to.
MAX_ALL_HELD_BYTES = 256 << 20
MAX_LENIENT_BYTES = 256 << 10
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS

Shape = TypeVar("Shape", bound=msgspec.Struct)

_IGNORED = (b"", b"id", b"retry")  # A comment has no field name.

Event = tuple[bytes, bytes]  # Its name and its data.


class Unreadable(Exception):
    pass


class Allowance:
    """What all calls together may still hold."""

    def __init__(self, size: int = MAX_ALL_HELD_BYTES) -> None:
        self.left = size


class Held:
    def __init__(self, allowance: Allowance) -> None:
        self._allowance, self._data = allowance, bytearray()
        self.size = 0

    def add(self, data: bytes) -> None:
        if self.size + len(data) > MAX_HELD_BYTES or len(data) > self._allowance.left:
            self.take()
            raise Unreadable
        self._data += data
        self.size += len(data)
        self._allowance.left -= len(data)

    def take(self) -> bytes:
        data, self._data = bytes(self._data), bytearray()
        self._allowance.left += self.size
        self.size = 0
        return data


class Inflater:
    """Undoes a Content-Encoding, piece by piece."""

    def __init__(self, codings: list[bytes]) -> None:
        self._codings = [coding for coding in codings if coding not in (b"", b"identity")]
        self._zlib: zlib._Decompress | None = None
        self.is_plain = not self._codings

    def feed(self, data: bytes) -> bytes:
        if self.is_plain:
            return data
        if self._codings not in ([b"gzip"], [b"x-gzip"], [b"deflate"]):
            raise Unreadable
        unpacked = bytearray()
        while data:
            if self._zlib is None or self._zlib.eof:  # Some servers pack each event by itself.
                # `deflate` comes with zlib's wrapper, whose first byte ends in 8, or bare.
                bare = self._codings == [b"deflate"] and data[0] & 0x0F != zlib.DEFLATED
                self._zlib = zlib.decompressobj(-zlib.MAX_WBITS if bare else _GZIP_OR_ZLIB)
            try:
                unpacked += self._zlib.decompress(data, MAX_HELD_BYTES + 1 - len(unpacked))
            except zlib.error:
                raise Unreadable from None
            if len(unpacked) > MAX_HELD_BYTES:
                raise Unreadable
            data = self._zlib.unused_data
        return bytes(unpacked)


def read_json(raw: bytes, shape: type[Shape]) -> Shape:
    """Builds only the fields that `shape` names, so prompts and embeddings are skipped at little cost."""
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(raw, type=shape)
    if len(raw) <= MAX_LENIENT_BYTES:
        with suppress(ValueError, RecursionError):
            # Engines send -Infinity as a log probability, and half a character as a token.
            return msgspec.convert(json.loads(raw.decode("utf-8-sig", errors="replace")), shape)
    raise Unreadable


class EventSplitter:
    """Cuts a stream of server-sent events, however it was split, into events."""

    def __init__(self, held: Held) -> None:
        self.stray_lines = False  # Some lines were no part of an event.
        self._held = held
        self._after_cr = self._after_line = False

    @property
    def between_events(self) -> bool:
        return not (self._held.size or self._after_cr)

    def feed(self, data: bytes) -> list[Event]:
        if not data:
            return []
        if self._after_cr and data[:1] == b"\n":
            data = data[1:]
        self._after_cr = data[-1:] == b"\r"
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if self._after_line and data[:1] == b"\n":
            data = b"\n" + data  # The blank line was split between two reads.
        *blocks, rest = data.split(b"\n\n")
        if blocks and self._held.size:
            blocks[0] = self._held.take() + blocks[0]
        if rest:
            self._held.add(rest)
        if data:
            self._after_line = rest[-1:] == b"\n"
        return [event for block in blocks if (event := self._parse(block))[1]]

    def finish(self) -> Event:
        """What no blank line has ended."""
        return self._parse(self._held.take())

    def _parse(self, block: bytes) -> Event:
        if block.startswith(b"data: ") and b"\n" not in block:
            return b"", block[6:]
        name, data = b"", []
        for line in block.removeprefix(codecs.BOM_UTF8).split(b"\n"):
            field, _, value = line.partition(b":")
            if field == b"data":
                data.append(value.removeprefix(b" "))
            elif field == b"event":
                name = value.strip()
            elif field not in _IGNORED:
                self.stray_lines = True
        return name, b"\n".join(data)


class _Reader:
    def __init__(self, head: Head, allowance: Allowance) -> None:
        self._inflater, self._held = Inflater(head.tokens(b"content-encoding")), Held(allowance)

    def release(self) -> None:
        self._held.take()


class _DocumentReader(_Reader):
    unread = False

    def _hold(self, payload: bytes) -> None:
        try:
            if not self.unread:
                self._held.add(self._inflater.feed(payload))
        except Unreadable:
            self.unread = True

    def _parse(self, shape: type[Shape]) -> Shape:
        """Without any fields, if it cannot be read."""
        if not self.unread:
            with suppress(Unreadable):
                return read_json(self._held.take(), shape)
        self.unread = True
        return shape()


class RequestReader(_DocumentReader):
    def __init__(self, head: Head, allowance: Allowance) -> None:
        super().__init__(head, allowance)
        self.asked, self.hash = RequestFields(), hashlib.sha256()
        self.size, self.whole = 0, False

    def feed(self, payload: bytes, last: bool) -> None:
        self.size, self.whole = self.size + len(payload), last
        self.hash.update(payload)
        self._hold(payload)
        if last:
            self.asked = self._parse(RequestFields)


class JsonResponseReader(_DocumentReader):
    untimed = False

    def __init__(self, head: Head, allowance: Allowance, answer: Answer) -> None:
        super().__init__(head, allowance)
        self._answer = answer

    def feed(self, payload: bytes) -> int:
        self._hold(payload)
        return 0

    def finish(self) -> int:
        self._answer.take(self._parse(Said))
        return 0


class StreamReader(_Reader):
    def __init__(self, head: Head, allowance: Allowance, answer: Answer) -> None:
        super().__init__(head, allowance)
        self._answer, self._events = answer, EventSplitter(self._held)
        self.untimed = False  # An event that may have held output was lost, so later times would mislead.
        self._given_up = self._skipped = self._any_event = False

    @property
    def unread(self) -> bool:
        foreign = self._any_event and not (self._answer.recognised or self._answer.errored)
        return self.untimed or self._skipped or self._events.stray_lines or foreign

    @property
    def between_events(self) -> bool:
        return self._inflater.is_plain and self._events.between_events and not self.untimed

    def feed(self, payload: bytes) -> int:
        """How many events with output it completes."""
        try:
            events = () if self._given_up else self._events.feed(self._inflater.feed(payload))
        except Unreadable:
            self._given_up = self.untimed = True
            return 0
        outputs = 0
        for name, data in events:
            try:
                outputs += self._take(name, data) and not self.untimed
            except Unreadable:
                self._skipped = True
                self.untimed |= data.lstrip().startswith(b"{")
        return outputs

    def finish(self) -> int:
        """Some servers leave out the last blank line. Half an event, though, means that the stream was cut."""
        name, data = self._events.finish()
        with suppress(Unreadable):
            return int(bool(data) and self._take(name, data) and not self.untimed)
        return 0

    def _take(self, name: bytes, data: bytes) -> bool:
        if name == b"ping":
            return False
        if data.startswith(b"[DONE]"):
            self._answer.terminated = True
            return False
        self._any_event = True
        self._answer.errored |= name == b"error"
        return name != b"error" and self._answer.take(read_json(data, Said))
