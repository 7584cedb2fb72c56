"""Valid inputs for each target, from the stored samples and the tests' own makers."""

import gzip
import json
import zlib

import msgspec

from tests.formats.samples import content, samples
from tests.sources.test_engine_spans import sglang_tree, tensorrt_span, triton_step
from tests.support import app_spans, load_tools, spans, tool_files

NEXT = b"\n\f"  # Between the parts of one input: the files of a folder, or a request and its response.


def stored(name, pattern):
    return [path.read_bytes() for sample in samples(name) for path in sorted(sample.glob(pattern))]


def folders(name, read):
    """Each file is its name, a line end, and its bytes."""
    listed = [sorted((sample / name).iterdir()) for sample in samples(name)]
    return [NEXT.join(b"%b\n%b" % read(path) for path in paths) for paths in listed]


def batches():
    bodies = [zlib.decompress(batch) for batch in stored("batch", "batch")]
    return [*bodies, *(msgspec.json.encode(msgspec.msgpack.decode(body)) for body in bodies)]


def recordings():
    def unpacked(path):
        data = path.read_bytes()
        return path.name.removesuffix(".gz").encode(), gzip.decompress(data) if path.suffix == ".gz" else data

    t = 1_790_000_000 * 10**9
    times = {"client_send": t, "client_chunks": [t + 10**6, t + 10**7], "client_done": t + 10**8}
    meta = {"model": "m", "engine_ready": t, "flags": ["--max-num-seqs", "8"]}
    least = b"meta.json\n%b%brequests.jsonl\n%b" % (_json(meta), NEXT, _json({"id": "a", **times}))
    return [*folders("recording", unpacked), least]


def objectives():
    [settings] = content(samples("config")[-1])["settings"]
    return [
        text.encode()
        for text in (*settings["slo"], "flow.context median <= 1.5 min", "itl p99<80ms where shape=512x128")
    ]


def exports():
    root = spans.span("POST /ask", -9, 2000, attributes={"http.route": "/ask"}, kind=spans.Kind.SERVER)
    said = app_spans.chat("chat", 0, 1, ttft=140).attributes
    call = spans.span("chat big", -2, 1010, root, said, kind=spans.Kind.CLIENT)
    search = spans.span("search", -8, -3, root, {"laggard.phase": "context"}, failed=True)
    resource = {"service.name": "app", "k8s.pod.name": "pod-1"}
    triton = spans.span("InferRequest", 0, 100, events={"HTTP_SEND_START": 96}, kind=spans.Kind.SERVER)
    tgi = {"validation_time": "350µs", "queue_time": "120.5ms", "inference_time": "1.2s", "time_per_token": "30ms"}
    return [
        spans.export(spans.vllm_span()),
        spans.export(root, search, call, spans.vllm_span(parent=call), resource=resource),
        spans.export(*sglang_tree()),
        spans.export(tensorrt_span()),
        spans.export(triton, *triton_step("resnet", triton, 4, 44, 94)),
        spans.export(spans.span("generate", 0, 1400, None, tgi)),
    ]


def _json(value):
    return json.dumps(value).encode()


def _call(asked, *said, coding=b""):
    request = (
        b"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n"
    )
    if asked.get("stream"):
        rest = b"Content-Type: text/event-stream\r\n\r\n" + b"".join(b"data: %b\n\n" % _json(each) for each in said)
    else:
        body = gzip.compress(_json(*said), mtime=0) if coding else _json(*said)
        rest = b"Content-Encoding: %b\r\nContent-Length: %d\r\n\r\n%b" % (coding, len(body), body)
    return request % (len(_json(asked)), _json(asked)) + NEXT + b"HTTP/1.1 200 OK\r\nX-Request-Id: x\r\n" + rest


def calls():
    asked, usage = {"model": "m", "user": "u", "max_tokens": 9}, {"prompt_tokens": 7, "completion_tokens": 1}
    choice = {"id": "c", "choices": [{"index": 0, "delta": {"content": "a"}, "finish_reason": "stop"}], "usage": usage}
    anthropic = [
        {"type": "message_start", "message": {"id": "m", "usage": {"input_tokens": 7, "cache_read_input_tokens": 2}}},
        {"type": "content_block_delta", "delta": {"text": "a"}},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 1}},
        {"type": "message_stop"},
    ]
    responses = [
        {"type": "response.output_text.delta", "delta": "a"},
        {"type": "response.incomplete", "response": {"status": "incomplete", "incomplete_details": {"reason": "x"}}},
    ]
    streams = [_call(asked | {"stream": True}, *said) for said in ([choice, choice], anthropic, responses)]
    return [*streams, _call(asked, choice), _call(asked, choice, coding=b"gzip")]


def results():
    reading = {"gpu_power_usage": 70.5, "gpu_memory_used": 1.5, "nvidia_power_violation": 3}
    telemetry = {"timestamp_ns": load_tools.T_NS, "gpu_uuid": "GPU-1", "gpu_index": 0, "telemetry_data": reading}
    files = [*(values for _, values, _ in load_tools.LAYOUTS.values()), [telemetry], exports()]
    return [b"\n".join(map(_json, values)) for values in files]


def tools():
    texts = [*(text for _, text in tool_files.REQUESTS.values()), *tool_files.SUMMARIES.values(), tool_files.DMON]
    return [text.encode() for text in texts]


PAGES = [
    b'# TYPE vllm:num_requests_running gauge\nvllm:num_requests_running{engine="0"} 3.0\n'
    b'vllm:num_requests_waiting{model_name="a \\"b"} 5 1700000000000\nvllm:kv_cache_usage_perc 0.25\n'
    b"vllm:num_preemptions_total 2\nvllm:prefix_cache_hits_total 1e+03\nvllm:prefix_cache_queries_total 4000\n",
    b'sglang:num_running_reqs{dp_rank="0",tp_rank="1"} 4\nsglang_num_queue_reqs{priority=""} 3\n'
    b"sglang:token_usage 0.5\n",
    b"".join(
        b'DCGM_FI_DEV_%b{gpu="3",UUID="GPU-a",modelName="H100",Hostname="node"} 79\n' % name
        for name in b"SM_CLOCK POWER_USAGE FB_USED FB_FREE GPU_TEMP XID_ERRORS POWER_VIOLATION".split()
    ),
]
LOGS = [
    b"id,start,latency_ms,ttft (s),prompt_tokens,status,run\n"
    b"a,2026-04-30T11:23:14.5+09:00,150.5,0.1,7,200,x\nb,2026-04-30T11:23:15Z,1500,0.2,9,error,y\n",
    b"Load test\n\nsent_at;finished_at;duration;itls_ms\n"
    b"30.04.2026 11:23:14,25;30.04.2026 11:23:15,75;1,5 s;[12, 13]\n"
    b"30.04.2026 11:23:16;30.04.2026 11:24:18;0:01:02;[]\n",
    b"timestamp\te2e\tqueue_ms\tprefill_ms\tdecode_ms\nApr 30, 2026 1:02:03 PM\t1m2.5s\t1\t2\t3\n",
    b'{"ts": 1777515794.25, "e2e_ms": 150, "ttft_ms": 100, "usage": {"prompt_tokens": 7}, "gaps_ms": [20, 30]}\n'
    b'{"ts": 1777515795, "e2e_ms": 15, "ttft_ms": null, "ok": false}\n',
    b'[{"time_local": "30/Apr/2026:11:23:14 +0000", "request_time": "0.150", "status": "499", "request_length": 90}]',
    b'[{"start_s": 10.5, "end_s": 11.5, "token_times_s": [10.6, 11.4], "retries": 1, "traceparent": "00-ab-cd-01"}]',
    b"timestamp, index, clocks.current.sm [MHz], power.draw [W], memory.used [MiB], clocks_event_reasons.active\n"
    b"2026/04/30 11:23:14.000, 0, 1410 MHz, 299.50 W, 2 MiB, 0x0000000000000044\n"
    b"2026/04/30 11:23:14.001, 1, 1980, [Not Supported], 2, [N/A]\n",
    b'<?xml version="1.0" ?>\n<nvidia_smi_log><timestamp>Thu Apr 30 02:23:14 2026</timestamp><gpu id="0:1">'
    b"<uuid>GPU-1</uuid><clocks><sm_clock>1275 MHz</sm_clock></clocks>"
    b"<gpu_power_readings><power_draw>67.03 W</power_draw></gpu_power_readings><processes><process_info><pid>7</pid>"
    b"<used_memory>1 MiB</used_memory></process_info></processes></gpu></nvidia_smi_log>\n",
]
