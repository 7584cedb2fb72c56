"""Opens text as people really save it: gzipped or not, in UTF-8 or UTF-16."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from laggard.errors import LaggardError

MAX_LINE_CHARS = 16 << 20
MAX_FILE_CHARS = 4 << 30
_DAMAGED = (EOFError, zlib.error, gzip.BadGzipFile)


@contextmanager
def opened(path: Path, name: str) -> Iterator[IO[str]]:
    """Goes by content, since browsers unpack a download and keep its name."""
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            wide = stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            yield io.TextIOWrapper(cast(IO[bytes], stream), encoding="utf-16" if wide else "utf-8-sig")
    except UnicodeError:
        raise LaggardError(f"{name}: not UTF-8 or UTF-16 text; save it as UTF-8") from None
    except _DAMAGED as error:
        raise LaggardError(f"{name}: cut off or damaged ({error}); copy it again") from None
    except OSError as error:
        raise LaggardError(f"{name}: cannot be read ({error.strerror}); check the path and its permissions") from None


def numbered_lines(path: Path, name: str, most_chars: int = MAX_LINE_CHARS) -> Iterator[tuple[int, str]]:
    """Each line with its number and its line end."""
    number = size = 0
    with opened(path, name) as text:
        try:
            while line := text.readline(most_chars + 1):
                number, size = number + 1, size + len(line)
                if len(line) > most_chars:
                    raise LaggardError(f"{name}, line {number}: over {most_chars >> 20} MiB; put one record a line")
                if size > MAX_FILE_CHARS:
                    raise LaggardError(f"{name}: over {MAX_FILE_CHARS >> 30} GiB unpacked; give a shorter range")
                # Files joined with cat keep each part's BOM.
                yield number, line.strip("\ufeff\x1a")
        except _DAMAGED as error:
            raise LaggardError(f"{name}: cut off or damaged after line {number} ({error}); copy it again") from None
