"""Reads JSON files as people really save them, and says where one is broken."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, cast

import msgspec

from laggard.errors import LaggardError

MAX_LINE_CHARS = 16 << 20
MAX_FILE_CHARS = 4 << 30


def json_lines(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object with its line number. Blank lines are passed over."""
    number = size = 0
    with _opened(path) as text:
        try:
            while line := text.readline(MAX_LINE_CHARS + 1):
                number, size = number + 1, size + len(line)
                if len(line) > MAX_LINE_CHARS:
                    raise LaggardError(f"{path}, line {number}: over {MAX_LINE_CHARS >> 20} MiB; put one object a line")
                if size > MAX_FILE_CHARS:
                    raise LaggardError(f"{path}: over {MAX_FILE_CHARS >> 30} GiB unpacked; export a shorter range")
                # Files joined with cat keep each part's BOM.
                if line := line.strip("\ufeff\x1a \t\r\n"):
                    yield number, _parse(line, f"{path}, line {number}", "mend or remove that line")
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise LaggardError(f"{path}: cut off or damaged after line {number} ({error}); copy it again") from None


def json_object(path: Path) -> dict[str, Any]:
    with _opened(path) as text:
        content = text.read(MAX_LINE_CHARS + 1)
    if len(content) > MAX_LINE_CHARS:
        raise LaggardError(f"{path}: over {MAX_LINE_CHARS >> 20} MiB; it should hold one small JSON object")
    return _parse(content.rstrip("\x1a"), str(path), "mend it or copy it again")


def _parse(text: str, where: str, fix: str) -> dict[str, Any]:
    try:
        value = msgspec.json.decode(text)
    except msgspec.DecodeError as error:
        raise LaggardError(f"{where}: torn or not JSON ({error}); {fix}") from None
    except RecursionError:
        raise LaggardError(f"{where}: nested too deeply; {fix}") from None
    if not isinstance(value, dict):
        raise LaggardError(f"{where}: not a JSON object; {fix}")
    return value


@contextmanager
def _opened(path: Path) -> Iterator[IO[str]]:
    """Goes by content, since browsers unpack a download and keep its name."""
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            wide = stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            yield io.TextIOWrapper(cast(IO[bytes], stream), encoding="utf-16" if wide else "utf-8-sig")
    except UnicodeError:
        raise LaggardError(f"{path}: not UTF-8 or UTF-16 text; save it as UTF-8") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise LaggardError(f"{path}: cut off or damaged ({error}); copy it again") from None
    except OSError as error:
        raise LaggardError(f"{path}: cannot be read ({error.strerror}); check the path and its permissions") from None
