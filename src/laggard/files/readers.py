"""Chooses a file's reader by its content."""

import re
from pathlib import Path

from laggard.errors import LaggardError
from laggard.files import otlp_json
from laggard.files.file import File, Reader
from laggard.files.gpus import smi_csv, smi_xml
from laggard.files.load_tools import aiperf, bench_serving, guidellm, llmperf
from laggard.files.logs import request_log
from laggard.files.recording.layout import CONTEXT_REQUESTS
from laggard.records.rows import TABLES

GPU_READERS = (aiperf.GPU_READER, smi_xml.READER, smi_csv.READER)
# SGLang's results look like vLLM's, and almost any table could be a request log.
READERS = (
    *(otlp_json.READER, guidellm.READER, bench_serving.SGLANG, bench_serving.VLLM, aiperf.READER, llmperf.READER),
    *GPU_READERS,
    request_log.READER,
)
_WHAT_IS_READ = f"Laggard reads these, plain or gzipped: {', '.join(reader.name for reader in READERS)}"
_PROMETHEUS = re.compile(r"^# TYPE \S+ (counter|gauge|histogram|summary|untyped)\s*$", re.MULTILINE)
_DEEP = re.compile(r'(\s*(\[|\{\s*"[^"]*"\s*:)){100}')
_BINARY = re.compile(r"[\x00-\x08]")


def reader_of(file: File) -> Reader:
    if not file.head.strip("\ufeff\x1a \t\r\n"):
        raise file.refusal("empty; check that the tool which wrote it has finished")
    # A stray control character further down is a fault of one label.
    if _BINARY.search(file.head.lstrip().partition("\n")[0]):
        raise _unknown(file)
    if _is_of_a_recording(file.path):
        raise file.refusal(f"one part of a recording; give its folder, {file.path.parent}")
    if _PROMETHEUS.search(file.head):
        raise file.refusal(
            "a Prometheus scrape, which holds totals and no single request; "
            "give a load tool's result, or watch the endpoint with `laggard up --scrape URL`"
        )
    for reader in READERS:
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
