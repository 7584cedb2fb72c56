"""The same few requests as each known tool saves them, and as scripts do. One more, which failed, comes last."""

import json
from datetime import UTC, datetime
from typing import NamedTuple

T = 1_777_515_794


class Call(NamedTuple):
    start_s: float
    ttft_ms: int
    e2e_ms: int
    ok: bool = True

    @property
    def status(self):
        return 200 if self.ok else 503

    @property
    def end_s(self):
        return self.start_s + self.e2e_ms / 1000

    def at_ns(self, ms=0):
        return T * 10**9 + round(self.start_s * 1000 + ms) * 10**6

    def date(self, ms=0):
        return datetime.fromtimestamp(self.at_ns(ms) / 1e9, UTC).isoformat()


GOOD = [Call(0.25, 120, 2150), Call(1.5, 340, 4725), Call(2.125, 95, 1310), Call(3.75, 210, 3480)]
CALLS = [*GOOD, Call(4.5, 30, 40, ok=False)]
URL = "http://127.0.0.1:8000/v1/completions"


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def csv(header, rows):
    return "".join(",".join(map(str, row)) + "\n" for row in ([[header]] if header else []) + list(rows))


def _k6_samples():
    for c in CALLS:
        values = {"http_reqs": 1, "http_req_duration": c.e2e_ms, "http_req_sending": 0.02}
        values |= {"http_req_waiting": c.ttft_ms, "http_req_failed": int(not c.ok), "iteration_duration": 100_000}
        yield from ((name, c, value) for name, value in values.items())


def _k6_json():
    declared = [{"type": "Metric", "data": {"type": "trend"}, "metric": "http_req_duration"}]
    return lines(
        declared
        + [
            {"metric": name, "type": "Point", "data": {"time": c.date(c.e2e_ms), "value": value, "tags": {"url": URL}}}
            for name, c, value in _k6_samples()
        ]
    )


def _jmeter(header=True):
    def row(c, label="chat", message="OK"):
        sent = [c.at_ns() // 10**6, c.e2e_ms, label, c.status, message, "Users 1-1", "text", str(c.ok).lower(), ""]
        return [*sent, 900, 300, 1, 1, URL, c.ttft_ms, 0, 1]

    names = (
        "timeStamp,elapsed,label,responseCode,responseMessage,threadName,dataType,success,failureMessage,bytes,"
        "sentBytes,grpThreads,allThreads,URL,Latency,IdleTime,Connect"
    )
    others = [row(GOOD[0], "chat-0"), row(GOOD[0], "turn", '"Number of samples in transaction : 1, failing : 0"')]
    return csv(header and names, [*map(row, CALLS), *others])


def _vegeta(number, c):
    sent = {"attack": "", "seq": number, "code": 200 * c.ok, "timestamp": c.date(), "latency": c.e2e_ms * 10**6}
    return sent | {"bytes_out": 30, "bytes_in": 900, "error": "" if c.ok else "EOF", "url": URL}


def _genai_bench(unit):
    def record(c, scale={"s": 1000, "ms": 1}[unit]):
        times = {"ttft": c.ttft_ms / scale, "e2e_latency": c.e2e_ms / scale, "num_output_tokens": 2}
        return (times if c.ok else dict.fromkeys(times)) | {"num_input_tokens": 9, "error_code": None if c.ok else -1}

    totals = {"num_requests": 5, "stats": {"ttft": {"p50": 1, "p99": 2}}}
    return json.dumps(
        {"aggregated_metrics": totals, "individual_request_metrics": [*map(record, CALLS)], "_time_unit": unit}
    )


def _inference_perf(c):
    times = [900 + c.start_s + c.ttft_ms / 1000] * 2 + [900 + c.end_s]
    info = {"input_tokens": 9, "response_metrics": {"output_token_times": times} if c.ok else None}
    error = None if c.ok else {"error_type": "503", "error_msg": "secret"}
    ends = {"start_time": 900 + c.start_s, "end_time": 900 + c.end_s}
    return ends | {"request": "secret", "response": "secret", "info": info, "error": error}


def _perf_analyzer(c):
    deltas = {5: {"role": "assistant", "content": ""}, c.ttft_ms: {"content": "secret"}, c.e2e_ms: {"content": "."}}
    events = {ms: "data: " + json.dumps({"choices": [{"delta": delta}]}) for ms, delta in deltas.items()}
    events = events | {c.e2e_ms + 9: "data: [DONE]"} if c.ok else {c.e2e_ms: '{"error": {"message": "secret"}}'}
    outputs = [{"response": f"{text}\n\n"} for text in events.values()]
    return {"timestamp": c.at_ns(), "response_timestamps": [*map(c.at_ns, events)], "response_outputs": outputs}


def ollama(c, load_ms=4):
    if not c.ok:
        return [{"error": "secret"}]
    parts = {"load": load_ms, "prompt_eval": c.ttft_ms - 4, "eval": c.e2e_ms - c.ttft_ms}
    last = {f"{name}_duration": ms * 10**6 for name, ms in (parts | {"total": sum(parts.values())}).items()}
    said = {"model": "m", "created_at": c.date(c.e2e_ms), "response": "secret"}
    return [said | {"done": False}, said | {"done": True, "eval_count": c.e2e_ms // 20} | last]


def logged(c):
    return {"latency_ms": c.e2e_ms, "ttft_ms": c.ttft_ms, "status": c.status}


# The kind that the report names, and the text.
REQUESTS = {
    "k6 JSON": ("k6", _k6_json()),
    "k6 CSV": (
        "k6",
        csv(
            "metric_name,timestamp,metric_value,url",
            ([name, T + int(c.end_s), f"{value:f}", URL] for name, c, value in _k6_samples()),
        ),
    ),
    "JMeter": ("JMeter", _jmeter()),
    "JMeter without a header": ("JMeter", _jmeter(header=False)),
    "vegeta JSON": ("vegeta", lines(_vegeta(*each) for each in enumerate(CALLS))),
    "vegeta CSV": (
        "vegeta",
        csv("", ([c.at_ns(), c.status, c.e2e_ms * 10**6, 30, 900, "", "aGk=", "", 0, "POST", URL, ""] for c in CALLS)),
    ),
    "hey": (
        "hey",
        csv(
            "response-time,DNS+dialup,DNS,Request-write,Response-delay,Response-read,status-code,offset",
            ([c.e2e_ms / 1000, 0, 0, 0, c.ttft_ms / 1000, 1, c.status, c.start_s] for c in CALLS),
        ),
    ),
    "genai-bench": ("genai-bench", _genai_bench("s")),
    "genai-bench in ms": ("genai-bench", _genai_bench("ms")),
    "inference-perf": ("inference-perf", json.dumps([*map(_inference_perf, CALLS)], indent=1)),
    "perf_analyzer": (
        "perf_analyzer",
        json.dumps({"experiments": [{"requests": [*map(_perf_analyzer, CALLS)]}], "service_kind": "openai"}),
    ),
    "LMBenchmark": (
        "LMBenchmark",
        csv(
            "generation_tokens,ttft,generation_time,launch_time,finish_time,status",
            ([2, c.ttft_ms / 1000, 1, T + c.start_s, T + c.end_s, c.status] for c in CALLS),
        ),
    ),
    "Ollama": ("Ollama", lines(record for c in CALLS for record in ollama(c))),
    "deep in a document": (
        "request log",
        json.dumps(
            {
                "duration_s": 60,
                "summary": {"latency_ms": {"p50": 1, "p99": 2}},
                "out": {"warmup": [logged(GOOD[0])], "slowest": [logged(GOOD[1])], "all": [*map(logged, CALLS)]},
            }
        ),
    ),
    "runs that hold requests": (
        "request log",
        lines({"concurrency": n, "elapsed_s": 9, "results": [*map(logged, CALLS[n::2])]} for n in (0, 1)),
    ),
    "lists side by side": (
        "request log",
        json.dumps({"n": 5, **{key: [logged(c)[key] for c in CALLS] for key in logged(GOOD[0])}}),
    ),
    "a summary in the last line": (
        "request log",
        lines([*map(logged, CALLS), {"duration_ms": 60_000, "latency_ms": 9, "p99_latency_ms": 4700}]),
    ),
    "statistics of each request's gaps": (
        "request log",
        lines(logged(c) | {"itl_ms": {"p50": 20, "p99": 50}, "results": [{"latency_ms": 7}]} for c in CALLS),
    ),
    "seconds without a unit": (
        "request log",
        csv("latency,ttft,output_tokens,ok", ([c.e2e_ms / 1000, c.ttft_ms / 1000, 150, c.ok] for c in CALLS)),
    ),
    "ms without a unit": (
        "request log",
        csv("latency,ttft,output_tokens,ok", ([c.e2e_ms, c.ttft_ms / 1000, 150, c.ok] for c in CALLS)),
    ),
    "a date and a time": (
        "request log",
        csv(
            "Date,Time,latency_ms,ttft_ms,status",
            ([*c.date().removesuffix("+00:00").split("T"), *logged(c).values()] for c in CALLS),
        ),
    ),
}

VLLM_SUMMARY = {"num_prompts": 1000, "completed": 995, "request_throughput": 4.0, "total_input_tokens": 9}
VLLM_SUMMARY |= {"duration": 250.0, "mean_e2el_ms": 900.0, "median_e2el_ms": 812.5, "p99_e2el_ms": 2450.0}
_LEVELS_S = {"mean": 0.9, "median": 0.8125, "p99": 2.45, "max": 3}
# In each, 995 requests completed, with a median of 812.5 ms and a P99 of 2,450 ms.
SUMMARIES = {
    "vLLM": json.dumps(VLLM_SUMMARY, indent=1),
    "SGLang": lines(
        [VLLM_SUMMARY | {"server_info": {"slo": {"p99_ttft_ms": 1}}, "median_e2e_latency_ms": 812.5, "p99_itl_ms": 0}]
    ).replace("p99_e2el", "p99_e2e_latency"),
    "printed": "INFO 04-30 02:23:14 [a.py:1] Start\n====== Serving Benchmark Result ======\n"
    "Successful requests:     995   \nBenchmark duration (s):  250.00\n---End-to-end Latency---\n"
    "Median E2EL (ms):        812.50\nP99 E2EL (ms):           2450.00\n==========\nP99 E2EL (ms): 1\n",
    "a run in a row": "n_requests,error_rate,wall_time_s,lat_p50_s,lat_p99_s,gpu_util,power\n"
    "1000,0.005,250,0.8125,2.45,90,300\n",
    "GenAI-Perf": 'Metric,avg,p99,p50\nRequest Latency (ms),900.00,"2,450.00",812.50\n\n'
    "Metric,Value\nRequest Count (count),995.00\n\nMetric,GPU,avg\nGPU Power Usage (W),gpu0,300\n",
    "AIPerf": json.dumps(
        {
            "aiperf_version": "0.8.0",
            "request_count": {"unit": "requests", "avg": 995.0},
            "request_latency": {"unit": "ms", "p50": 812.5, "p99": 2450},
            "warmup_metrics": {"request_latency": {"unit": "ms", "p50": 1, "p99": 2}},
        }
    ),
    "inference-perf": json.dumps(
        {
            "load_summary": {"count": 1000},
            "successes": {"count": 995, "latency": {"request_latency": _LEVELS_S}},
            "failures": {"count": 5, "request_latency": {"median": 9, "p99": 9}},
        }
    ),
    "Locust": "Type,Name,Request Count,Failure Count,Median Response Time,Average Content Size,50%,99%,100%\n"
    "POST,/v1/completions,1000,5,800,80,812.5,2450,3000\nMETRIC,ttft,995,0,90,0,90,200,300\n"
    ",Aggregated,1995,5,400,40,400,2000,3000\n",
    "JMeter": "Label,# Samples,Average,Median,99% Line,Error %\nchat,1000,900,812.5,2450,0.50%\nTOTAL,1000,1,1,1,0%\n",
    "k6": json.dumps(
        {
            "metrics": {
                "http_req_duration": {"values": {"med": 812.5, "p(99)": 2450}},
                "iteration_duration": {"values": {"med": 1, "p(99)": 2}},
                "http_reqs": {"values": {"count": 1000, "rate": 4}},
                "http_req_failed": {"values": {"rate": 0.005, "passes": 5}},
            }
        }
    ),
    "vegeta": json.dumps(
        {"latencies": {"50th": 812_500_000, "99th": 2_450_000_000}, "earliest": "", "duration": 10**11}
        | {"requests": 1000, "success": 0.995, "status_codes": {"200": 995}}
    ),
}
DMON = (
    "#Date       Time        gpu    pwr  gtemp  mtemp     sm   mclk   pclk     fb\n"
    "#YYYYMMDD   HH:MM:SS    Idx      W      C      C      %    MHz    MHz     MB\n"
    " 20260430   02:23:14      0    281     64      -     97   1593   1410   7000\n"
    " 20260430   02:23:14      1    302     83      -     99   1593   1155   7000\n"
)
