"""A marker in prompts, completions and keys, sent by every way in, is kept nowhere and passed on to nobody."""

import json
import subprocess
import time
import urllib.request
from contextlib import closing
from dataclasses import replace
from typing import get_args

import pytest

from lab.process import LAGGARD, Laggard, clean_environment, eventually, free_port
from laggard.records.cleaning import clean_tenant
from laggard.records.rows import Source
from laggard.runtime.config.settings import Settings
from laggard.sdk import Recorder
from laggard.sources.spans import Kind
from tests.proxy.rig import Caller, post
from tests.support import load_tools, markers, spans
from tests.support.markers import CONTROL, SECRET
from tests.support.upstream import DONE, LAST_CHUNK, STREAM_HEAD, Upstream, chat_event, chunk, event, response

SOURCES = set(get_args(Source))
ADDRESS = f"{SECRET}@example.com"
ECHO = f"cannot answer {SECRET}"
ANSWERS = [
    STREAM_HEAD + chunk(chat_event({"content": SECRET, "reasoning_content": SECRET}, "stop") + DONE) + LAST_CHUNK,
    response({"id": "whole", "choices": [{"index": 0, "text": SECRET, "finish_reason": ECHO, "stop_reason": SECRET}]}),
    response({"error": {"message": ECHO, "type": ECHO, "param": SECRET}}, 400, headers=[f"Set-Cookie: {SECRET}"]),
    STREAM_HEAD + chunk(event({"error": {"message": ECHO}})) + LAST_CHUNK,
    response(ECHO.encode(), 500, "text/plain"),
    f"{ECHO}\r\n\r\n".encode(),
]


def with_key(url):
    return url.replace("//", f"//user:{SECRET}@") + f"/path?key={SECRET}"


def through_the_proxy(port, upstream):
    body = {
        "model": with_key(f"http://{CONTROL}"),
        "user": ADDRESS,
        "stream": True,
        "messages": [{"content": SECRET}],
        "stop": SECRET,
    }
    keys = [f"Authorization: Bearer {SECRET}", f"X-Api-Key: {SECRET}", f"Cookie: {SECRET}", f"traceparent: {SECRET}"]
    for answer in ANSWERS:
        upstream.replies(answer)
        with closing(Caller(port)) as caller:
            caller.send(post(body, *keys, path=f"http://u:{SECRET}@front/v1/chat/completions?key={SECRET}")).response()
    assert all(SECRET.encode() in asked.head + asked.body for asked in upstream.requests)
    return True


def through_the_sdk(socket):
    recorder = Recorder(socket=socket, model=with_key(f"http://{CONTROL}"), version=with_key("http://h"))
    with (
        pytest.raises(ValueError, match=ECHO),
        recorder.request("from-the-sdk", route=with_key("http://h"), tenant=with_key("http://sdk")),
    ):
        raise ValueError(ECHO)
    recorder.close()


def as_spans(url):
    """An application's calls, and an engine's."""
    said = ["gen_ai.prompt", "gen_ai.prompt.0.content", "gen_ai.completion.0.content", "gen_ai.input.messages"]
    said += ["gen_ai.output.messages", "input.value", "http.request.header.authorization", "exception.message"]
    told = dict.fromkeys(said, SECRET) | {"url.full": with_key("http://h"), "server.address": with_key("http://h")}
    told |= {"gen_ai.operation.name": "chat", "gen_ai.request.model": with_key(f"http://{CONTROL}")}
    root = spans.span(f"POST {with_key('http://app')}", 0, 9000, kind=Kind.SERVER)
    made = [root, *(spans.span("chat", 100 * n, 100 * n + 500, root, told) for n in range(3))]
    made += [spans.span("chat", 8500, 8600, root, told | {"error.type": f"ValueError: {ECHO}"}, failed=True)]
    made += [engine := spans.vllm_span(with_key("cmpl-http://h"), parent="")]
    engine.attributes |= dict.fromkeys(said, SECRET)
    later_ns = time.time_ns() - root.end_ns
    made = [replace(each, start_ns=each.start_ns + later_ns, end_ns=each.end_ns + later_ns) for each in made]
    events = [{"name": name, "timeUnixNano": "1", "attributes": spans.pairs({"content": SECRET})} for name in said]
    listed = [spans.json_span(each, events=events) for each in made]
    listed[-2]["status"]["message"] = ECHO
    document = spans.export(
        *listed, resource={"service.name": with_key(f"http://{CONTROL}"), "process.command_args": [SECRET]}
    )
    for kind, body in (("json", spans.as_json(document)), ("x-protobuf", spans.as_protobuf(document))):
        headers = {"Content-Type": f"application/{kind}", "Authorization": f"Bearer {SECRET}"}
        urllib.request.urlopen(urllib.request.Request(f"{url}/v1/traces?key={SECRET}", body, headers)).close()


def as_files(cli, url, folder):
    texts = {
        "generated_texts": [SECRET] * 2,
        "errors": ["", ECHO],
        "model_id": with_key(f"http://{CONTROL}"),
        "api_key": SECRET,
    }
    asked = json.dumps({"body": {"model": CONTROL, "prompt": SECRET}, "headers": {"Authorization": SECRET}})
    guided = [
        load_tools.guidellm_request(load_tools.T + n, ECHO * n, request_args=asked, output=SECRET) for n in (0, 1)
    ]
    logged = {"time": load_tools.T, "latency_ms": 9, "url": with_key("http://h"), "prompt": SECRET, "error": ECHO}
    results = [
        load_tools.vllm_run(**texts),
        load_tools.sglang_run(**texts | {"server_info": {"model_path": CONTROL, "api_key": SECRET}}),
        load_tools.aiperf_record(error={"code": 400, "type": "Error", "message": ECHO}),
        {"benchmarks": [load_tools.guidellm_benchmark(guided[:1], guided[1:], args={"target": with_key("http://h")})]},
        [load_tools.llmperf_response(), load_tools.llmperf_response(error_code=400, error_msg=ECHO)],
        logged | {"model": with_key("http://h"), "user": ADDRESS, "api_key": SECRET, "response": SECRET},
    ]
    said = ""
    for result in results:
        done = cli("import", load_tools.saved(folder, result), "--collector", url)
        assert done.code == 0, done.err
        said += done.out + done.err
    return said


def test_no_way_in_leaves_it_anywhere(cli, tmp_path):
    with Upstream() as upstream, Upstream() as receiver, Upstream() as scraped:
        receiver.replies(response(ECHO.encode(), 400))
        scraped.replies(response(ECHO.encode(), 500))
        flags = ["--upstream", upstream.url, "--scrape", with_key(scraped.url), "--webhook", with_key(receiver.url)]
        flags += ["--label", f"from={with_key('http://h')}", "--replica", with_key("http://h")]
        with Laggard(tmp_path / CONTROL, "up", *flags, "--slo", "e2e p99 < 0.01ms by model for 1s") as up:
            up.wait_for_log("laggard: up.")
            as_spans(up.url)
            imports = as_files(cli, up.url, tmp_path)
            (collector := up.part("collector")).suspend()  # So that batches stay in the spool.
            through_the_proxy(up.proxy_port, upstream)
            through_the_sdk(Settings(data=str(up.data)).socket_path)
            spool = {}

            def all_spooled():
                spool.update(markers.files(up.data / "spool"))
                return all(markers.places_with(word, spool=spool) for word in ("malformed", "from-the-sdk", "HTTP 500"))

            eventually(all_spooled, 20)
            collector.resume()
            up.wait_until(lambda: through_the_proxy(up.proxy_port, upstream) and receiver.requests)
            up.wait_until(lambda: {source for row in up.rows("requests") for source in row["sources"]} == SOURCES)
            up.wait_until(
                lambda: {"http://sdk/path", clean_tenant(ADDRESS)} <= {row["tenant"] for row in up.rows("verdicts")}
            )
            by_address = cli("explain", up.url, "--only", f"tenant={ADDRESS}", "--slowest", "1", "--json").json()
            assert by_address["tenant"] == clean_tenant(ADDRESS)
            with urllib.request.urlopen(f"{up.url}/metrics") as page:
                answers = {"metrics": page.read(), "health": str(up.client.get("health")).encode()}
            assert (
                cli("export", tmp_path / "export", "--collector", up.url, "--start", "2020-01-01T00:00:00Z").code == 0
            )
    kept = {
        "spool": spool,
        "data": markers.files(up.data),
        "store": markers.tables(up.data / "store"),
        "export": markers.files(tmp_path / "export"),
        "log": {"up": up.log.encode(), "import": imports.encode()},
        "webhook": {n: asked.body for n, asked in enumerate(receiver.requests)},
        "answer": answers,
    }
    controls = markers.places_with(CONTROL, **kept)
    assert markers.kinds_of(controls) == kept.keys()
    assert {"store requests", "store inbox", "store rollup_minute", "answer metrics"} <= controls
    assert markers.places_with(SECRET, **kept) == set()


@pytest.mark.parametrize(
    "arguments",
    [
        "report --clickhouse {url}",
        "report --write-token={secret} --read-token {secret}",
        "report {url}",
        "doctor --collector {url}",
        "alert test --webhook {url}",
        "alert test --webhook {url}/{secret} --port {url}",
        "agent --scrape ftp{url}",
        "proxy --upstream {url}",
    ],
)
def test_no_error_repeats_a_key(cli, arguments):
    with Upstream() as server:
        server.replies(response(b"{}", 403))
        done = cli(*arguments.format(url=with_key(server.url), secret=SECRET).split())
    assert done.err or done.out
    assert SECRET not in done.err + done.out


def test_a_store_that_refuses_the_login_is_named_without_it(tmp_path):
    with Upstream() as server:
        server.replies(response(b"Code: 516. DB::Exception: Authentication failed", 403, "text/plain"))
        flags = [
            "--clickhouse",
            with_key(server.url),
            "--data",
            tmp_path,
            "--port",
            free_port(),
            "--grpc-port",
            free_port(),
        ]
        command = [*LAGGARD, "collector", *map(str, flags)]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=clean_environment()) as collector:
            said = collector.stderr.readline()
            collector.terminate()
            said += collector.stderr.read()
    assert markers.holds(server.requests[0].head, SECRET)
    assert str(server.port) in said
    assert SECRET not in said
