"""The official client, through the proxy, to real vLLM with the plugin and its own spans both on."""

import json
import shutil
import statistics
import subprocess
import time
from contextlib import contextmanager

import openai
import pytest

from lab.engine import VLLM, Engine
from lab.process import Laggard, clean_environment, eventually, free_port
from laggard.records.latency import PHASES, measure
from laggard.records.rows import Request

pytestmark = [pytest.mark.engine, pytest.mark.timeout(900), pytest.mark.filterwarnings("ignore:deprecated")]

# nginx holds back only a stream that is not chunked, as one is that has come through a hop speaking HTTP/1.0.
NGINX = """
daemon off; master_process off; pid {folder}/nginx.pid; error_log stderr; events {{}}
http {{
    access_log off;
    client_body_temp_path {folder}; proxy_temp_path {folder};
    fastcgi_temp_path {folder}; uwsgi_temp_path {folder}; scgi_temp_path {folder};
    server {{
        listen 127.0.0.1:{port};
        location /v1/chat {{ proxy_pass http://127.0.0.1:{port}/inner/v1/chat; proxy_buffering on; }}
        location /inner/ {{ proxy_pass {upstream}/; proxy_buffering off; }}
        location / {{ proxy_pass {upstream}; proxy_buffering off; }}
    }}
}}
"""


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with Engine(tmp_path_factory.mktemp("engine"), every_way_in=True) as running:
        yield running


def client(laggard, **options):
    return openai.OpenAI(base_url=f"http://127.0.0.1:{laggard.proxy_port}/v1", api_key="none", **options)


def stream(api, model, user, chat=True, max_tokens=8, hang_up=False):
    """The response's id, and its TTFT in milliseconds from when the call left the client."""
    sent = []
    api._client.event_hooks["request"] = [lambda _: sent.append(time.perf_counter())]
    asked = {"model": model, "max_tokens": max_tokens, "stream": True, "user": user, "extra_body": {"ignore_eos": True}}
    create = api.chat.completions.create if chat else api.completions.create
    first = None
    with create(**asked, **{"messages": [{"role": "user", "content": "Hi"}]} if chat else {"prompt": "Hi"}) as chunks:
        for chunk in chunks:
            if first is None and (chunk.choices[0].delta.content if chat else chunk.choices[0].text):
                first = time.perf_counter()
                if hang_up:
                    break
    return chunk.id, (first - sent[0]) * 1000


def all_joined(engine, tenant, completed):
    """vLLM sends a span only for a call that completed."""
    sources = [row["sources"] for row in engine.rows("requests") if row["tenant"] == tenant]
    return sources.count(["recorder", "spans", "proxy"]) >= completed


def test_three_sources_give_one_row_a_request(engine):
    api = client(engine)
    ttfts = dict(stream(api, engine.model, "once", chat=n % 2) for n in range(20))
    cancelled, _ = stream(api, engine.model, "once", max_tokens=500, hang_up=True)
    plain = api.completions.create(model=engine.model, prompt=["a", "b"], n=2, max_tokens=3, user="once")
    with pytest.raises(openai.NotFoundError):
        api.completions.create(model="no-such-model", prompt="a", user="once")
    eventually(lambda: all_joined(engine, "once", len(ttfts) + 1) and len(engine.rows("verdicts")) >= 23)
    rows = [Request(**row) for row in engine.rows("requests")]
    outcomes = dict.fromkeys([*ttfts, plain.id], "completed") | {cancelled: "cancelled"}
    assert (len(rows), {row.id: row.outcome for row in rows if row.outcome != "failed"}) == (23, outcomes)
    assert all({"recorder", "proxy"} <= set(row.sources) and row.observer == "client" for row in rows)
    measured = {row.id: measure(row) for row in rows if row.id in ttfts}
    assert all(sum(ms[phase] or 0 for phase in PHASES) == pytest.approx(ms["e2e"]) for ms in measured.values())
    assert len(engine.rows("verdicts")) == 23
    assert any(gauge["running"] is not None for gauge in engine.rows("gauges"))
    ours, theirs = statistics.median(ms["ttft"] for ms in measured.values()), statistics.median(ttfts.values())
    print(f"Median TTFT: {ours:.2f} ms by Laggard, {theirs:.2f} ms by the client")
    assert ours <= theirs


def test_the_percentiles_are_those_of_vllms_own_load_client(engine, cli, tmp_path):
    calls, before = 60, len(engine.rows("requests"))
    load = ["--base-url", f"http://127.0.0.1:{engine.proxy_port}", "--model", engine.model, "--ignore-eos"]
    load += ["--dataset-name", "random", "--input-len", "48", "--output-len", "12", "--random-range-ratio", "0.5"]
    load += ["--num-prompts", str(calls), "--request-rate", "2", "--extra-body", '{"user": "load"}']
    load += ["--ready-check-timeout-sec", "0", "--save-result", "--save-detailed", "--result-filename", "result.json"]
    load += ["--percentile-metrics", "ttft,tpot,itl,e2el", "--metric-percentiles", "50,90,99", "--disable-tqdm"]
    env = clean_environment(VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1")
    subprocess.run([VLLM, "bench", "serve", *load], cwd=tmp_path, env=env, check=True)
    theirs = json.loads((tmp_path / "result.json").read_text())
    eventually(lambda: all_joined(engine, "load", calls))
    report = cli("report", engine.url, "--only", "tenant=load", "--json").json()
    assert report["requests"] == theirs["completed"] == len(engine.rows("requests")) - before == calls
    pairs = {
        f"{metric} {level}": (report["latency_ms"][metric][level], theirs[f"{level}_{their_name}_ms"])
        for metric, their_name in {"ttft": "ttft", "tpot": "tpot", "itl": "itl", "e2e": "e2el"}.items()
        for level in ("p50", "p90", "p99")
    }
    for name, (ours_ms, theirs_ms) in pairs.items():
        print(f"{name}: {ours_ms:.1f} ms by Laggard, {theirs_ms:.1f} ms by the client")
    # The client's times also hold its own work and its waits for a core.
    assert {name: pair for name, pair in pairs.items() if pair[0] != pytest.approx(pair[1], rel=0.05, abs=20)} == {}


@contextmanager
def nginx(folder, upstream):
    port = free_port()
    (config := folder / "nginx.conf").write_text(NGINX.format(folder=folder, port=port, upstream=upstream))
    with subprocess.Popen(["nginx", "-e", "stderr", "-c", config]) as process:
        try:
            eventually((folder / "nginx.pid").exists)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


@pytest.mark.skipif(not shutil.which("nginx"), reason="needs nginx on PATH")
def test_nginx_is_blamed_where_it_buffers_and_only_there(engine, tmp_path):
    with nginx(tmp_path, engine.api) as url, Laggard(tmp_path / "edge", "up", "--upstream", url) as edge:
        edge.wait_for_log("laggard: up.")
        api = client(edge)
        buffered = {stream(api, engine.model, "edge", chat, 40)[0]: chat for chat in [True, False] * 5}
        verdicts = eventually(lambda: len(found := edge.rows("verdicts")) == 10 and found)
        assert {verdict["id"]: "proxy_buffering" in verdict["causes"] for verdict in verdicts} == buffered
        assert "proxy_buffering off" in edge.client.get("report")["summary"]
