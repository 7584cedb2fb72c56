"""Turns SOURCE arguments into files that can be read more than once."""

import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from pathlib import Path

from laggard.errors import LaggardError
from laggard.files.file import File, OnlySummary, Options, Progress, Reader
from laggard.files.readers import GPU_READERS, reader_of
from laggard.files.runs import LoadRuns
from laggard.records.rows import Request

STANDARD_INPUT = "-"
MAX_FILE_BYTES = 4 << 30
_PIECE = 1 << 20


@dataclass
class Inputs:
    folders: list[Path] = field(default_factory=list)
    files: list[tuple[File, Reader]] = field(default_factory=list)
    runs: LoadRuns = field(default_factory=LoadRuns)

    @property
    def request_files(self) -> list[tuple[File, Reader]]:
        return [(file, reader) for file, reader in self.files if reader not in GPU_READERS]


@contextmanager
def open_inputs(options: Mapping[str, Options], progress: Progress) -> Iterator[Inputs]:
    """`options` is by source. Copies of pipes last until the block ends."""
    inputs = Inputs()
    with ExitStack() as copies:
        for source, own in options.items():
            name = "standard input" if source == STANDARD_INPUT else source
            if source != STANDARD_INPUT and Path(source).is_dir():
                inputs.folders.append(Path(source))
                continue
            file = File(_readable(source, name, copies, progress), name, own, progress)
            _check_size(name, file.path.stat().st_size)
            file.check_swelling(partial(_check_size, name))
            if twin := next((other for other, _ in inputs.files if _same_text(file, other)), None):
                twin.notes.append(f"{name} is the same, and counts once.")
            else:
                inputs.files.append((file, reader_of(file)))
        yield inputs


def _readable(source: str, name: str, copies: ExitStack, progress: Progress) -> Path:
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
    # It has no name, so it is gone however the process ends.
    copy = copies.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    while piece := pipe.read(_PIECE):
        _check_size(name, copy.tell() + len(piece))
        copy.write(piece)
        progress(f"copying {name}: {copy.tell() >> 20:,} MiB")
    copy.flush()
    return Path(f"/dev/fd/{copy.fileno()}")


def _check_size(name: str, size_bytes: int) -> None:
    if size_bytes > MAX_FILE_BYTES:
        raise LaggardError(f"{name}: over {MAX_FILE_BYTES >> 30} GiB unpacked; give a shorter range")


def _same_text(one: File, other: File) -> bool:
    return one.head == other.head and all(a == b for a, b in zip_longest(_pieces(one), _pieces(other)))


def _pieces(file: File) -> Iterator[str]:
    with file.opened() as text:
        yield from iter(partial(text.read, _PIECE), "")


def place_as_stored(file: File, reader: Reader, stored_end_ns: Callable[[Request], int | None]) -> None:
    """Puts a file without dates where an earlier import put it, so that its rows are known again."""
    try:
        first = next(reader.sound_rows(file.anew()), None)
    except OnlySummary:
        return
    if isinstance(first, Request) and first.clock != "epoch" and (end_ns := stored_end_ns(first)) is not None:
        file.saved_ns += end_ns - first.end_ns
