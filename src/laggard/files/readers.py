"""Chooses a file's reader by its content."""

import re
from pathlib import Path

from laggard.files import otlp_json
from laggard.files.file import File, Reader
from laggard.files.gpus import smi_csv, smi_xml
from laggard.files.load_tools import aiperf, guidellm, llmperf, sglang_bench, vllm_bench
from laggard.files.logs import request_log
from laggard.records.rows import TABLES

GPU_READERS = (aiperf.GPU_READER, smi_xml.READER, smi_csv.READER)
# SGLang's results look like vLLM's, and almost any table could be a request log.
READERS = (
    *(otlp_json.READER, guidellm.READER, sglang_bench.READER, vllm_bench.READER, aiperf.READER, llmperf.READER),
    *GPU_READERS,
    request_log.READER,
)
_WHAT_IS_READ = f"Laggard reads these, plain or gzipped: {', '.join(reader.name for reader in READERS)}"
_PROMETHEUS = re.compile(r"^# TYPE \S+ (counter|gauge|histogram|summary|untyped)\s*$", re.MULTILINE)
_BINARY = re.compile(r"[\x00-\x08]")


def reader_of(file: File) -> Reader:
    if not file.head.strip("\ufeff\x1a \t\r\n"):
        raise file.refusal("empty; check that the tool which wrote it has finished")
    if found := _BINARY.search(file.head):
        line = file.head.count("\n", 0, found.start()) + 1
        raise file.refusal(f"binary data, not text; {_WHAT_IS_READ}", line)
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
    first_line = next(number for number, line in enumerate(file.head.split("\n"), start=1) if line.strip())
    raise file.refusal(f"not a kind of file that is known; {_WHAT_IS_READ}", first_line)


def _is_of_a_recording(path: Path) -> bool:
    beside = ("requests.jsonl", "requests.jsonl.gz")
    is_recording = (path.parent / "meta.json").exists() and any((path.parent / name).exists() for name in beside)
    return is_recording and path.name.removesuffix(".gz") in ("meta.json", *(f"{name}.jsonl" for name in TABLES))
