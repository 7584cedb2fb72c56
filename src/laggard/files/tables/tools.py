"""The tools that are known by the names in their files, and what those names and numbers mean."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from laggard.files.tables.fields import stem


class Tool(NamedTuple):
    name: str
    signature: str  # Its files have all of these names. `a|b` is either.
    unit: str = ""  # Of the times in `columns` and `timed`. In a summary, of all.
    columns: Mapping[str, str] = {}  # As with `--column`, where the usual names would not do.
    timed: str = ""  # Further columns whose times are in `unit`.
    stamp: str = "start"  # What its timestamp marks.
    engine: str = ""
    note: str = ""
    detail: str = ""  # For a summary: how to get single requests from it.


UNKNOWN = Tool("", "", detail="give a log with a row for each request, or start the engine with `laggard run`")
_FIRST_BYTE = "Its TTFT is the time to the first byte, which is too low if the server sends headers before any token."
_WITH_FAILURES = "Its percentiles include the requests that failed."

K6 = Tool(
    "k6",
    "http_req_duration http_req_waiting http_req_failed",
    "ms",
    {"e2e": "http_req_duration", "ttft": "http_req_waiting", "error": "http_req_failed"},
    stamp="end",
    note=_FIRST_BYTE,
)
JMETER = Tool(
    "JMeter",
    "timeStamp elapsed threadName|allThreads|grpThreads|responseMessage|sentBytes",
    "ms",
    {"e2e": "elapsed", "ttft": "Latency", "start": "timeStamp", "request_bytes": "sentBytes"},
    note=_FIRST_BYTE,
)
LOG_TOOLS = (
    K6,
    JMETER,
    JMETER._replace(signature="elapsed Latency label|Connect responseCode|Connect"),  # With fewer columns saved.
    Tool(
        "oha",
        "request-start DNS+dialup request-duration",
        "s",
        {"e2e": "request-duration", "start": "request-start"},
    ),
    Tool(
        "vegeta",
        "attack seq code latency bytes_out",
        "ns",
        {"e2e": "latency", "start": "timestamp", "http_status": "code", "request_bytes": "bytes_out", "id": "none"},
    ),
    Tool(
        "hey",
        "response-time DNS+dialup Response-delay",
        "s",
        {"e2e": "response-time", "ttft": "Response-delay", "start": "offset"},
        note=f"{_FIRST_BYTE} hey saves no request that timed out or got no response.",
    ),
    Tool(
        "genai-bench",
        "ttft e2e_latency num_input_tokens num_output_tokens error_code",
        "s",
        {"error": "error_code", "http_status": "error_code"},
        timed="ttft e2e_latency",
    ),
    Tool(
        "inference-perf",
        "start_time end_time request response info",
        "s",
        {"start": "start_time", "end": "end_time", "chunk_times": "output_token_times"},
    ),
    Tool("LMBenchmark", "ttft generation_time generation_tokens launch_time finish_time", "s", timed="ttft"),
    Tool(
        "Ollama",
        "total_duration|eval_duration eval_count|load_duration",
        "ns",
        timed="total_duration load_duration prompt_eval_duration eval_duration",
        stamp="end",
        engine="ollama",
    ),
    Tool(
        "nginx",
        "request_time|upstream_response_time time_local|time_iso8601|msec|remote_addr|body_bytes_sent|request_uri|"
        "request_length|upstream_addr|upstream_status|upstream_response_time|upstream_header_time|"
        "upstream_connect_time|http_user_agent",
        "s",
        timed="request_time upstream_response_time",
        stamp="end",
    ),
    Tool("Envoy", "response_flags|upstream_host|upstream_cluster|upstream_service_time", "ms", timed="duration"),
)
# What the first row of a table without a header looks like, and the names of its columns.
HEADLESS = {
    re.compile(r"\d{19},\d{1,3},\d+,\d+,\d+,"): "timestamp code latency bytes_out bytes_in error body attack seq "
    "method url headers",
    re.compile(r"\d{13},\d+,.*,(true|false),.*,\d+,\d+,\d+$", re.IGNORECASE): "timeStamp elapsed label responseCode "
    "responseMessage threadName dataType success failureMessage bytes sentBytes grpThreads allThreads URL Latency "
    "IdleTime Connect",
}

VLLM = Tool(
    "vllm bench serve",
    "request_throughput completed|successful_requests total_input_tokens|tokenizer_id",
    detail="run `vllm bench serve` with --save-result --save-detailed, and give its .json (of a sweep, run=N.json)",
)
SGLANG = Tool(
    "SGLang bench_serving",
    "accept_length|server_info|total_output_tokens_retokenized|total_generated_tokens_retokenized",
    detail="run SGLang's `bench_serving` with --output-details",
)
AIPERF = Tool(
    "AIPerf or GenAI-Perf",
    "request_latency request_count|input_config|aiperf_version|output_sequence_length",
    columns={
        "tpot": "inter_token_latency",
        "itl": "inter_chunk_latency",
        "completed": "request_count",
        "e2e": "request_latency",
    },
    detail="give AIPerf's profile_export.jsonl (--export-level records), or GenAI-Perf's profile_export.json",
)
LOCUST = Tool(
    "Locust",
    "request_count failure_count median_response_time average_content_size",
    "ms",
    {"e2e": "99%"},
    note=f"{_WITH_FAILURES} They are rounded, and with stream=True they end at the response's headers.",
)
SUMMARY_TOOLS = (
    SGLANG,
    VLLM,
    AIPERF,
    LOCUST,
    Tool(
        "llmperf",
        "results_num_completed_requests",
        columns={"itl": "none"},  # It includes the first token.
        detail="give the *_individual_responses.json that llmperf wrote beside it",
    ),
    Tool(
        "inference-perf",
        "load_summary successes",
        "s",
        {"completed": "count"},
        detail="set report.request_lifecycle.per_request to true",
    ),
    Tool(
        "perf_analyzer",
        "inferences_second client_send",
        "us",
        detail="run perf_analyzer with --profile-export-file",
    ),
    K6._replace(
        signature="http_req_duration http_reqs",
        columns={"e2e": "http_req_duration", "ttft": "http_req_waiting"},
        note=f"{_WITH_FAILURES} {_FIRST_BYTE}",
        detail="run k6 with --out json=FILE",
    ),
    Tool(
        "JMeter",
        "label samples error_% median",
        "ms",
        {"e2e": "99% Line"},
        note=_WITH_FAILURES,
        detail="give the .jtl that `jmeter -l` writes",
    ),
    Tool(
        "vegeta",
        "latencies status_codes earliest",
        "ns",
        {"success_rate": "success", "completed": "none"},
        note=_WITH_FAILURES,
        detail="give the output of `vegeta encode`",
    ),
)


def tool_of(names: Iterable[str], tools: Iterable[Tool]) -> Tool:
    """Each key of a dotted path is a name."""
    found = {stem(key) for name in names for key in name.split(".")}
    fits = (tool for tool in tools if all(found & set(map(stem, each.split("|"))) for each in tool.signature.split()))
    return next(fits, UNKNOWN)
