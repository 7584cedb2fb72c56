"""Opens SOURCE arguments so that they can be read more than once, and chooses each one's reader by its content."""

import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from pathlib import Path

from laggard.diagnosis.columns import Columns
from laggard.errors import LaggardError
from laggard.files import otlp_json, summaries
from laggard.files.file import File, Options, Progress, Reader
from laggard.files.gpus import smi_csv, smi_xml
from laggard.files.load_tools import aiperf, bench_serving, guidellm, llmperf, perf_analyzer
from laggard.files.logs import request_log
from laggard.files.recording.layout import CONTEXT_REQUESTS
from laggard.files.refusals import refuse_by_name, refuse_text
from laggard.files.runs import LoadRuns
from laggard.records.own_figures import OnlySummary
from laggard.records.rows import TABLES, Request

GPU_READERS = (aiperf.GPU_READER, smi_xml.READER, smi_csv.READER)
# SGLang's results look like vLLM's, and almost any table could be a request log.
READERS = (
    *(otlp_json.READER, guidellm.READER, bench_serving.SGLANG, bench_serving.VLLM, aiperf.READER, llmperf.READER),
    *(perf_analyzer.READER, summaries.PRINTED, summaries.BY_METRIC),
    *GPU_READERS,
    request_log.READER,
)
_WHAT_IS_READ = f"Laggard reads these, plain or gzipped: {', '.join(reader.name for reader in READERS)}"
_DEEP = re.compile(r'(\s*(\[|\{\s*"[^"]*"\s*:)){100}')
_BINARY = re.compile(r"[\x00-\x08]")
STANDARD_INPUT = "-"
MAX_FILE_BYTES = 4 << 30
_PIECE = 1 << 20


def reader_of(file: File) -> Reader:
    if not file.head.strip("\ufeff\x1a \t\r\n"):
        raise file.refusal("empty; check that the tool which wrote it has finished")
    refuse_by_name(file)
    # A stray control character further down is a fault of one label.
    if _BINARY.search(file.head.lstrip().partition("\n")[0]):
        raise _unknown(file)
    if _is_of_a_recording(file.path):
        raise file.refusal(f"one part of a recording; give its folder, {file.path.parent}")
    for reader in READERS:
        if reader is request_log.READER:
            refuse_text(file)
        if reader.recognises(file):
            return reader
    raise _unknown(file)


def _unknown(file: File) -> LaggardError:
    binary = _BINARY.search(file.head)
    at = binary.start() if binary else len(file.head) - len(file.head.lstrip())
    cause = "binary data, not text" if binary else "not a kind of file that is known"
    cause = "JSON that is nested too deeply" if _DEEP.match(file.head) else cause
    return file.refusal(f"{cause}; {_WHAT_IS_READ}", file.head.count("\n", 0, at) + 1)


def _is_of_a_recording(path: Path) -> bool:
    beside = ("requests.jsonl", "requests.jsonl.gz")
    is_recording = (path.parent / "meta.json").exists() and any((path.parent / name).exists() for name in beside)
    names = ("meta.json", *(f"{name}.jsonl" for name in (*TABLES, CONTEXT_REQUESTS)))
    return is_recording and path.name.removesuffix(".gz") in names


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
    first = next(iter(first)) if isinstance(first, Columns) else first
    if isinstance(first, Request) and first.clock != "epoch" and (end_ns := stored_end_ns(first)) is not None:
        file.saved_ns += end_ns - first.end_ns
