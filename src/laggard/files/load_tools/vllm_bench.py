"""Reads the results of `vllm bench serve`, of its sweeps, and of the older `benchmark_serving.py`."""

from collections.abc import Iterator

from laggard.files.file import File, Reader, Row
from laggard.files.json_values import first_keys
from laggard.files.load_tools import sglang_bench
from laggard.files.load_tools.bench_runs import is_run, read_runs
from laggard.files.load_tools.results import header_names, only_summary

_SAVE_DETAIL = "run `vllm bench serve` with --save-result --save-detailed"


def _is_sweep_table(file: File) -> bool:
    return {"tokenizer_id", "num_prompts", "request_throughput"} <= set(header_names(file))


def _recognises(file: File) -> bool:
    return _is_sweep_table(file) or (is_run(first_keys(file)) and not sglang_bench.READER.recognises(file))


def _read(file: File) -> Iterator[Row]:
    if _is_sweep_table(file):
        raise only_summary(file, f"{_SAVE_DETAIL}, and give the sweep's run=N.json files")
    return read_runs(file, _SAVE_DETAIL)


READER = Reader("vllm bench serve", _recognises, _read)
