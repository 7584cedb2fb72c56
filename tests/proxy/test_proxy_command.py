"""`laggard proxy`, and the proxy as a part of `up` and `run`."""

import socket
import subprocess
import sys

import openai
import psutil
import pytest

from lab.process import LAGGARD, Laggard, clean_environment, eventually, free_port
from tests.proxy.rig import Caller, post
from tests.support.upstream import response


def stream(port):
    with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="k", max_retries=0) as client:
        [id] = {each.id for each in client.chat.completions.create(model="m", messages=[], stream=True, user="ann")}
    return id


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "give --upstream"),
        (["--upstream", "http://127.0.0.1:1"], "is taken"),
        (["--upstream", "http://me:secret@127.0.0.1:1"], "has a password"),
        (["--upstream", "http://localhost:{port}"], "own port"),
    ],
)
def test_bad_usage_gets_one_line(flags, words):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        command = [*LAGGARD, "proxy", "--proxy-port", str(port), *(flag.format(port=port) for flag in flags)]
        done = subprocess.run(command, capture_output=True, text=True)
    [line] = done.stderr.splitlines()
    assert done.returncode == 2
    assert words in line
    assert "secret" not in line


def test_under_up_calls_reach_the_report(upstream, tmp_path):
    with Laggard(tmp_path, "up", "--upstream", upstream.url) as up:
        up.wait_for_log(f"Proxy: http://127.0.0.1:{up.proxy_port}")
        id = stream(up.proxy_port)
        upstream.replies(response(b"<html>"))
        Caller(up.proxy_port).send(post()).response()
        up.wait_until(lambda: "could not read in full" in str(up.client.get("report")["not_visible"]))
        row = up.wait_until(lambda: up.rows("requests"))[0]
        assert (row["id"], row["observer"], row["sources"], row["tenant"]) == (id, "client", ["proxy"], "ann")
        assert up.part("proxy").nice() == psutil.Process().nice()


def test_alone_it_starts_an_agent_and_serves_without_one_or_a_collector(upstream, tmp_path):
    port, log = free_port(), tmp_path / "log"
    flags = ["--upstream", upstream.url, "--proxy-port", port, "--port", free_port(), "--data", tmp_path]
    with log.open("w") as file:
        proxy = psutil.Popen([*LAGGARD, "proxy", *map(str, flags)], stderr=file, env=clean_environment())
    try:
        [agent] = eventually(proxy.children)
        assert stream(port)
        eventually(lambda: list(tmp_path.glob("spool/*")))
        agent.kill()
        assert stream(port)
    finally:
        proxy.terminate()
    assert proxy.wait(30) == 0, log.read_text()


def test_under_run_it_listens_before_the_engine_starts(upstream, tmp_path):
    port = free_port()
    engine = [sys.executable, "-c", f"import socket; socket.create_connection(('127.0.0.1', {port}))"]
    with socket.create_server(str(tmp_path / "a"), family=socket.AF_UNIX):  # As if another agent ran.
        flags = ["--upstream", upstream.url, "--proxy-port", str(port), "--socket", str(tmp_path / "a")]
        with Laggard(tmp_path, "run", *flags, engine=engine) as run:
            assert run.process.wait(60) == 0, run.log
    assert f"http://127.0.0.1:{port}" in run.log
