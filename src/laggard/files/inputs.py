"""Turns SOURCE arguments into files that can be read more than once."""

import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import BinaryIO

from laggard.errors import LaggardError
from laggard.files.file import File, Options, Reader
from laggard.files.readers import reader_of
from laggard.files.runs import LoadRuns
from laggard.files.text import check_bytes, check_size, opened

STANDARD_INPUT = "-"
_PIECE = 1 << 20


@dataclass
class Inputs:
    folders: list[Path] = field(default_factory=list)
    files: list[tuple[File, Reader]] = field(default_factory=list)
    runs: LoadRuns = field(default_factory=LoadRuns)
    notes: list[str] = field(default_factory=list)  # On the sources as a whole.


@contextmanager
def open_inputs(options: Mapping[str, Options], progress: Callable[[str], None]) -> Iterator[Inputs]:
    """`options` is by source. Copies of pipes last until the block ends."""
    inputs = Inputs()
    with ExitStack() as copies:
        for source, own in options.items():
            name = "standard input" if source == STANDARD_INPUT else source
            if source != STANDARD_INPUT and Path(source).is_dir():
                inputs.folders.append(Path(source))
                continue
            file = File(_readable(source, name, copies, progress), name, own, progress)
            check_size(file.path, name)
            if twin := next((other for other, _ in inputs.files if _same_text(file, other)), None):
                twin.notes.append(f"{name} is the same, and counts once.")
            else:
                inputs.files.append((file, reader_of(file)))
        yield inputs


def _readable(source: str, name: str, copies: ExitStack, progress: Callable[[str], None]) -> Path:
    path = Path(source)
    if source == STANDARD_INPUT:
        if sys.stdin is None or sys.stdin.isatty():
            raise LaggardError("nothing is piped to standard input; pipe a file in, or give its path")
        pipe = sys.stdin.buffer
    elif path.is_file():
        return path
    elif path.is_fifo():
        pipe = copies.enter_context(path.open("rb"))
    elif path.exists():
        raise LaggardError(f"{name}: a device or a socket; give a file or a pipe")
    else:
        raise LaggardError(f"{name}: no such file or folder; give a file, a recording folder or a collector's URL")
    return copies.enter_context(_copy_of(pipe, name, progress))


@contextmanager
def _copy_of(pipe: BinaryIO, name: str, progress: Callable[[str], None]) -> Iterator[Path]:
    """It has no name, so it is gone however the process ends."""
    with tempfile.TemporaryFile() as copy:
        while piece := pipe.read(_PIECE):
            check_bytes(copy.tell() + len(piece), name)
            copy.write(piece)
            progress(f"copying {name}: {copy.tell() >> 20:,} MiB")
        copy.flush()
        yield Path(f"/dev/fd/{copy.fileno()}")


def _same_text(one: File, other: File) -> bool:
    return one.head == other.head and all(a == b for a, b in zip_longest(_pieces(one), _pieces(other)))


def _pieces(file: File) -> Iterator[str]:
    with opened(file.path, file.name, file.encoding) as text:
        while piece := text.read(_PIECE):
            yield piece
