"""Opens text as people really save it: gzipped or not, in UTF-8, UTF-16 or Windows-1252."""

import codecs
import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, cast

from laggard.errors import LaggardError

MAX_LINE_CHARS = 16 << 20
MAX_FILE_BYTES = 4 << 30
MAX_SWELLING = 200  # Logs pack about 10 to 1, and gzip cannot pass 1,032 to 1.
_HARMLESS_BYTES = 16 << 20
_BATCH_CHARS = 1 << 16
_DAMAGED = (EOFError, zlib.error, gzip.BadGzipFile)
_SNIFFED_BYTES = 512
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("laggard.windows-1252", _as_windows_1252)


def _decoding(start: bytes) -> tuple[str, str]:
    """The encoding, and what to do with bytes that are not of it."""
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16", "strict"
    for encoding, high_bytes in (("utf-16-le", start[1::2]), ("utf-16-be", start[::2])):
        if len(high_bytes) < 2 * high_bytes.count(0) and start.count(0) < 1.2 * high_bytes.count(0):
            return encoding, "strict"
    # JSON is Unicode by its standard. Excel's plain CSV is not.
    is_json = start.removeprefix(codecs.BOM_UTF8).lstrip().startswith((b"{", b"["))
    return "utf-8-sig", "strict" if is_json else "laggard.windows-1252"


def decoded(raw: bytes, errors: str = "strict") -> str:
    """A small file that must be Unicode, such as one of settings."""
    return raw.decode(_decoding(raw[:_SNIFFED_BYTES])[0], errors)


@contextmanager
def opened(path: Path, name: str) -> Iterator[IO[str]]:
    """Goes by content, since browsers unpack a download and keep its name."""
    try:
        with path.open("rb") as file:
            file.seek(0)  # On macOS, all who open /dev/fd/N share one position.
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            start = stream.peek(_SNIFFED_BYTES)[:_SNIFFED_BYTES]
            if start.startswith(_WORKBOOKS):
                raise LaggardError(f"{name}: a workbook or a zip archive; save the sheet as CSV, or unpack it")
            yield io.TextIOWrapper(cast(IO[bytes], stream), *_decoding(start))
    except UnicodeError:
        raise LaggardError(f"{name}: not UTF-8 or UTF-16 text; save it as UTF-8") from None
    except _DAMAGED as error:
        raise LaggardError(f"{name}: cut off or damaged ({error}); copy it again") from None
    except OSError as error:
        raise LaggardError(f"{name}: cannot be read ({error.strerror}); check the path and its permissions") from None


def check_size(path: Path, name: str) -> None:
    check_bytes(path.stat().st_size, name)
    check_swelling(path, name, partial(check_bytes, name=name))


def check_swelling(path: Path, name: str, check_unpacked: Callable[[int], None] = lambda _bytes: None) -> None:
    """Unpacking alone is quick, so a small file that swells is refused before any line of it is parsed."""
    with suppress(OSError, *_DAMAGED), path.open("rb") as file, gzip.GzipFile(fileobj=file) as unpacked:
        while unpacked.read(1 << 20):
            check_unpacked(unpacked.tell())
            if unpacked.tell() > max(_HARMLESS_BYTES, MAX_SWELLING * file.tell()):
                raise LaggardError(
                    f"{name}: unpacks to over {MAX_SWELLING} times its size, as a decompression bomb does; "
                    "if it is sound, unpack it first"
                )


def check_bytes(size_bytes: int, name: str) -> None:
    if size_bytes > MAX_FILE_BYTES:
        raise LaggardError(f"{name}: over {MAX_FILE_BYTES >> 30} GiB unpacked; give a shorter range")


def line_batches(path: Path, name: str, most_chars: int = MAX_LINE_CHARS) -> Iterator[list[str]]:
    """Lines with their line ends, many at a time."""
    count = 0
    with opened(path, name) as text:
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
