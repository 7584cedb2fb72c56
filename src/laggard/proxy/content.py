"""Bodies held or unpacked for reading, within limits."""

import json
import zlib
from contextlib import suppress
from typing import TypeVar

import msgspec

MAX_HELD_BYTES = 16 << 20  # Of one JSON body, one event, or what one read unpacks to.
MAX_ALL_HELD_BYTES = 256 << 20
MAX_LENIENT_BYTES = 256 << 10
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS

Shape = TypeVar("Shape", bound=msgspec.Struct)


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
