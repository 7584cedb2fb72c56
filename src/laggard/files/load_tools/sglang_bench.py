"""Reads the results of SGLang's `bench_serving`."""

from collections.abc import Iterator

from laggard.files.file import File, Reader, Row
from laggard.files.json_values import first_keys
from laggard.files.load_tools.bench_runs import is_run, read_runs

_OWN_KEYS = {"accept_length", "server_info", "total_output_tokens_retokenized", "median_e2e_latency_ms"}


def _recognises(file: File) -> bool:
    keys = first_keys(file)
    return not keys.names.isdisjoint(_OWN_KEYS) and (is_run(keys) or not keys.whole)


def _read(file: File) -> Iterator[Row]:
    return read_runs(file, "run SGLang's `bench_serving` with --output-details")


READER = Reader("SGLang bench_serving", _recognises, _read)
