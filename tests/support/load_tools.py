"""Small results in each load tool's layout. In each, a request has its first token at 100 ms and ends at 150 ms."""

import json
from types import SimpleNamespace

from laggard.files.file import File, Options
from laggard.files.inputs import reader_of
from laggard.records.latency import measure
from laggard.records.rows import Request, Trace
from tests.support.logs import single_rows

T = 1_760_000_000
T_NS = T * 10**9 + 1


def read(path):
    file = File(path, path.name, Options(), lambda _: None)
    reader = reader_of(file)
    rows = single_rows(reader.read(file))
    requests = [row for row in rows if isinstance(row, Request)]
    traces = [row for row in rows if isinstance(row, Trace)]
    notes = " ".join(file.notes)
    return SimpleNamespace(kind=reader.name, rows=rows, requests=requests, traces=traces, file=file, notes=notes)


def saved(folder, *values, **style):
    path = folder / "result"
    path.write_text("".join(json.dumps(value, **style) + "\n" for value in values))
    return path


def figures(request):
    ms = measure(request)
    return tuple(None if ms[name] is None else round(ms[name], 2) for name in ("ttft", "max_gap", "e2e"))


def lists(count):
    one = {"input_lens": 7, "output_lens": 3, "ttfts": 0.1, "itls": [0.02, 0.03], "errors": "", "generated_texts": "hi"}
    return {key: [value] * count for key, value in one.items()}


def vllm_run(count=2, **more):
    about = {"date": "20251009-085320", "model_id": "m", "tokenizer_id": "m", "request_rate": 4.0, "completed": count}
    return about | {"request_throughput": 1.0, "output_throughput": 3.0} | lists(count) | more


def sglang_run(count=2, **more):
    about = {"request_rate": float("inf"), "server_info": {"model_path": "m"}, "completed": count}
    medians = {"median_e2e_latency_ms": 150.0, "median_ttft_ms": 100.0}
    return about | {"request_throughput": 1.0} | medians | lists(count) | more


def aiperf_record(metrics=None, error=None, **metadata):
    about = {"x_request_id": None, "request_start_ns": T_NS, "request_end_ns": T_NS + 170 * 10**6}
    measured = {
        "request_latency": {"value": 150.0, "unit": "ms"},
        "time_to_first_token": {"value": 100.0, "unit": "ms"},
        "inter_chunk_latency": {"value": [20.0, 30.0], "unit": "ms"},
        "input_sequence_length": {"value": 7, "unit": "tokens"},
        "output_sequence_length": {"value": 3, "unit": "tokens"},
    }
    about |= {"benchmark_phase": "profiling"} | metadata
    return {"metadata": about, "metrics": {} if error else measured | (metrics or {}), "error": error}


def guidellm_request(start=T, error=None, **more):
    info = {"timings": {"request_start": start, "first_token_iteration": None if error else start + 0.1}}
    return {
        "type_": "generative_request_stats",
        "request_id": f"own-{start}",
        "request_args": '{"body":{"model":"m","prompt":"secret"}}',
        "request_start_time": start,
        "request_end_time": start + 0.15,
        "prompt_tokens": 7,
        "output_tokens": 3,
        "info": info | {"error": error},
    } | more


def guidellm_old_request(**more):
    times = {"start_time": T, "first_token_time": T + 0.1, "end_time": T + 0.15, "inter_token_latency_ms": 25.0}
    return {"request_id": "own", "prompt_tokens": 7, "output_tokens": 3} | times | more


def guidellm_benchmark(successful, errored=(), incomplete=(), **more):
    requests = {"successful": successful, "errored": errored, "incomplete": incomplete, "total": None}
    return {"type_": "generative_benchmark", "requests": requests} | more


def guidellm_first_report():
    result = {"start_time": T, "end_time": T + 0.15, "first_token_time": 0.1, "decode_times": {"data": [0.02, 0.03]}}
    result |= {"prompt_token_count": 7, "output_token_count": 3}
    benchmark = {"mode": "synchronous", "results": [result], "errors": [{"message": "secret"}]}
    return {"benchmarks": [{"benchmarks": [benchmark]}]}


def llmperf_response(**more):
    times = {"ttft_s": 0.1, "end_to_end_latency_s": 0.15, "inter_token_latency_s": 0.05}
    return {"error_code": None, "error_msg": "", "number_input_tokens": 7, "number_output_tokens": 3} | times | more


# Each layout's reader, its values, and the longest gap that it shows.
LAYOUTS = {
    "vllm": ("vllm bench serve", [vllm_run(start_times=[50.0, 51.0], latencies=[0.15, 0.15])], 30),
    "vllm 2024": ("vllm bench serve", [vllm_run()], 30),
    "sglang": ("SGLang bench_serving", [sglang_run(), sglang_run()], 30),
    "aiperf": ("AIPerf", [aiperf_record(), aiperf_record()], 30),
    "guidellm": ("guidellm", [{"benchmarks": [guidellm_benchmark([guidellm_request()])]}], None),
    "guidellm 0.3": ("guidellm", [{"benchmarks": [guidellm_benchmark([guidellm_old_request()])]}], None),
    "guidellm 0.1": ("guidellm", [guidellm_first_report()], 30),
    "llmperf": ("llmperf", [[llmperf_response(), llmperf_response()]], None),
}
