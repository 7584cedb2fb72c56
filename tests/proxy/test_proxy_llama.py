"""The official client, through the proxy, to a real llama-server. LLAMA_MODEL is any chat model's GGUF file."""

import os
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from lab.process import Laggard, eventually, free_port

pytestmark = [
    pytest.mark.engine,
    pytest.mark.skipif(
        not {"LLAMA_SERVER", "LLAMA_MODEL"} <= os.environ.keys(), reason="needs LLAMA_SERVER and LLAMA_MODEL"
    ),
]
QUESTION = [{"role": "user", "content": "Name three rivers."}]


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("llama"), free_port()
    flags = ["--port", str(port), "--alias", "m", "--threads", "1", "--ctx-size", "1024", "--parallel", "1"]
    flags += ["--embeddings", "--pooling", "mean", "--ignore-eos"]
    with (folder / "llama.log").open("w") as log:
        command = [os.environ["LLAMA_SERVER"], "--model", os.environ["LLAMA_MODEL"], *flags]
        server = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        with Laggard(folder, "up", "--upstream", f"http://127.0.0.1:{port}/v1") as laggard:
            laggard.wait_for_log("laggard: up.")
            laggard.wait_until(lambda: "server is listening" in (folder / "llama.log").read_text())
            yield laggard
    finally:
        server.kill()
        server.wait()


@pytest.fixture
def client(up):
    with openai.OpenAI(base_url=f"http://127.0.0.1:{up.proxy_port}/v1", api_key="none", max_retries=0) as made:
        yield made


def rows(up, count=1, **fields):
    def matching():
        found = [row for row in up.rows("requests") if fields.items() <= row.items()]
        return len(found) >= count and found

    return eventually(matching)


def test_each_stream_is_one_row_with_the_clients_own_ttft(up, client):
    sent_ns, ttft_ms = [], {}
    client._client.event_hooks["request"].append(lambda _: sent_ns.append(time.monotonic_ns()))
    for _ in range(15):
        for each in client.chat.completions.create(model="m", messages=QUESTION, max_tokens=6, stream=True, user="a"):
            if each.id not in ttft_ms and each.choices and each.choices[0].delta.content:
                ttft_ms[each.id] = (time.monotonic_ns() - sent_ns[-1]) / 1e6
    found = rows(up, len(ttft_ms), tenant="a")
    assert sorted(row["id"] for row in found) == sorted(ttft_ms)
    assert {(row["outcome"], row["output_tokens"], row["finish_reason"]) for row in found} == {
        ("completed", 6, "length")
    }
    shortfall_ms = [ttft_ms[row["id"]] - (row["first_chunk_ns"] - row["start_ns"]) / 1e6 for row in found]
    print(f"The client's TTFT less the proxy's: median {statistics.median(shortfall_ms):.2f} ms")
    assert min(shortfall_ms) > 0


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/completions", {"prompt": "Three rivers are", "max_tokens": 4}),
        ("/responses", {"input": "Name three rivers.", "max_output_tokens": 4}),
        ("/messages", {"messages": QUESTION, "max_tokens": 4}),
    ],
)
def test_each_api_is_read(up, client, path, body, stream):
    tenant = f"{path} {stream}"
    client.post(path, body={**body, "model": "m", "stream": stream, "user": tenant}, cast_to=bytes)
    [row] = rows(up, tenant=tenant)
    assert (row["outcome"], row["model"], row["output_tokens"], row["max_tokens"]) == ("completed", "m", 4, 4)
    assert (row["first_chunk_ns"] is not None) == stream
    assert row["prompt_tokens"] > 2
    assert not row["id"].startswith("proxy-")


def test_an_embedding_has_no_output_tokens(up, client):
    usage = client.embeddings.create(model="m", input="Three rivers").usage
    [row] = rows(up, route="/v1/embeddings")
    assert (row["outcome"], row["prompt_tokens"], row["output_tokens"]) == ("completed", usage.prompt_tokens, 0)


def test_a_hang_up_is_cancelled_and_a_refusal_failed(up, client):
    with client.chat.completions.create(model="m", messages=QUESTION, stream=True, user="gone") as stream:
        next(stream)
    with pytest.raises(openai.BadRequestError):
        client.chat.completions.create(model="m", messages=QUESTION * 200, user="long")
    assert [rows(up, tenant=name)[0]["outcome"] for name in ("gone", "long")] == ["cancelled", "failed"]
    assert "could not read" not in str(up.client.get("report")["not_visible"])


def test_a_queue_for_its_one_slot_gets_its_own_flags(up, client):
    def ask(_):
        return list(client.chat.completions.create(model="m", messages=QUESTION, max_tokens=16, stream=True, user="q"))

    for clients in (*[1] * 10, 6):
        with ThreadPoolExecutor(clients) as pool:
            list(pool.map(ask, range(clients)))
    assert {row["engine"] for row in rows(up, 16, tenant="q")} == {"llama.cpp"}
    eventually(lambda: sum(row["tenant"] == "q" for row in up.rows("verdicts")) == 16)
    report = up.client.get("report", tenant="q")
    assert report["causes"][0]["cause"] == "queueing"
    assert report["causes"][0]["advice"].startswith("Give it more slots with --parallel")
    assert "Start the engine with" not in str(report["not_visible"])
