"""Streams the text of a file, plain or gzipped, within limits on its size."""

import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from laggard.errors import LaggardError

MAX_LINE_CHARS = 16 << 20
MAX_FILE_BYTES = 4 << 30
MAX_SWELLING = 200  # Logs pack about 10 to 1, and gzip cannot pass 1,032 to 1.
_HARMLESS_BYTES = 16 << 20
_BATCH_CHARS = 1 << 16
_DAMAGED = (EOFError, zlib.error, gzip.BadGzipFile)
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


@contextmanager
def opened(path: Path, name: str, encoding: str | None = None) -> Iterator[io.TextIOWrapper]:
    """With no `encoding` the text must be Unicode, as JSON is."""
    with unpacked(path, name) as stream:
        start = stream.peek(4)
        if start.startswith(_WORKBOOKS):
            raise LaggardError(f"{name}: a workbook or a zip archive; save the sheet as CSV, or unpack it")
        text = io.TextIOWrapper(stream, encoding or json.detect_encoding(start))
        try:
            yield text
        except UnicodeError:
            raise LaggardError(f"{name}: not {text.encoding} text throughout; save it as UTF-8") from None


@contextmanager
def unpacked(path: Path, name: str) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    """Tells gzip by its content, since browsers unpack a download and keep its name."""
    try:
        with path.open("rb") as file:
            file.seek(0)  # On macOS, all who open /dev/fd/N share one position.
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    except _DAMAGED as error:
        raise LaggardError(f"{name}: cut off or damaged ({error}); copy it again") from None
    except OSError as error:
        raise LaggardError(f"{name}: cannot be read ({error.strerror}); check the path and its permissions") from None


def check_size(path: Path, name: str) -> None:
    check_bytes(path.stat().st_size, name)
    check_swelling(path, name, partial(check_bytes, name=name))


def check_swelling(path: Path, name: str, check_unpacked: Callable[[int], None] = lambda _bytes: None) -> None:
    """Unpacking alone is quick, so a small file that swells is refused before any line of it is parsed."""
    with suppress(OSError, *_DAMAGED), path.open("rb") as file, gzip.GzipFile(fileobj=file) as stream:
        while stream.read(1 << 20):
            check_unpacked(stream.tell())
            if stream.tell() > max(_HARMLESS_BYTES, MAX_SWELLING * file.tell()):
                raise LaggardError(
                    f"{name}: unpacks to over {MAX_SWELLING} times its size, as a decompression bomb does; "
                    "if it is sound, unpack it first"
                )


def check_bytes(size_bytes: int, name: str) -> None:
    if size_bytes > MAX_FILE_BYTES:
        raise LaggardError(f"{name}: over {MAX_FILE_BYTES >> 30} GiB unpacked; give a shorter range")


def line_batches(path: Path, name: str, most_chars: int, encoding: str | None = None) -> Iterator[list[str]]:
    """Lines with their line ends, many at a time."""
    count = 0
    with opened(path, name, encoding) as text:
        try:
            while piece := text.read(min(_BATCH_CHARS, most_chars)):
                lines = io.StringIO(piece).readlines()
                count += len(lines)
                if not piece.endswith("\n"):
                    lines[-1] += text.readline(most_chars)
                if len(lines[-1]) > most_chars:
                    raise LaggardError(f"{name}, line {count}: over {most_chars >> 20} MiB; put one record a line")
                # Files joined with cat keep each part's BOM.
                yield [line.strip("\ufeff\x1a") for line in lines]
        except _DAMAGED as error:
            raise LaggardError(f"{name}: cut off or damaged after line {count} ({error}); copy it again") from None
