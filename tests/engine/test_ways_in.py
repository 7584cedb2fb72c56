"""The official client, through the proxy, to real vLLM with the plugin and its own spans both on."""

import shutil
import statistics
import subprocess
import time
from contextlib import contextmanager

import openai
import pytest
from laggard.sources.pending import HOLD_NS

from lab.engine import Engine
from lab.process import Laggard, eventually, free_port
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


def test_three_sources_give_one_row_a_request(engine):
    api = client(engine)
    ttfts = dict(stream(api, engine.model, "once", chat=n % 2) for n in range(20))
    cancelled, _ = stream(api, engine.model, "once", max_tokens=500, hang_up=True)
    plain = api.completions.create(model=engine.model, prompt=["a", "b"], n=2, max_tokens=3, user="once")
    with pytest.raises(openai.NotFoundError):
        api.completions.create(model="no-such-model", prompt="a", user="once")
    eventually(lambda: len(engine.rows("requests")) >= 23)
    time.sleep(2 * HOLD_NS / 1e9)  # The engine's exporter sends every 5 s, and its spans are then held as long.
    rows = [Request(**row) for row in engine.rows("requests")]
    outcomes = dict.fromkeys([*ttfts, plain.id], "completed") | {cancelled: "cancelled"}
    assert (len(rows), {row.id: row.outcome for row in rows if row.outcome != "failed"}) == (23, outcomes)
    assert all({"recorder", "proxy"} <= set(row.sources) and row.observer == "client" for row in rows)
    assert any("spans" in row.sources for row in rows)
    measured = {row.id: measure(row) for row in rows if row.id in ttfts}
    assert all(sum(ms[phase] or 0 for phase in PHASES) == pytest.approx(ms["e2e"]) for ms in measured.values())
    assert len(engine.rows("verdicts")) == 23
    assert any(gauge["running"] is not None for gauge in engine.rows("gauges"))
    ours, theirs = statistics.median(ms["ttft"] for ms in measured.values()), statistics.median(ttfts.values())
    print(f"Median TTFT: {ours:.2f} ms by Laggard, {theirs:.2f} ms by the client")
    assert ours <= theirs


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
