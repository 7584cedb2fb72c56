"""What becomes of calls when the proxy is told to stop."""

import signal
import socket
import sys
import threading
from contextlib import closing

import pytest

from lab.process import Laggard, eventually, free_port
from laggard.cli import supervisor
from laggard.proxy.upstream import Pool
from laggard.runtime.config.settings import Settings
from tests.proxy.rig import Caller, get, post, soon
from tests.proxy.test_proxy_outcomes import LAST_TOKEN, TOKEN
from tests.support.upstream import LAST_CHUNK, STREAM_HEAD


def refuses(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def test_a_stream_may_finish_but_not_for_ever(proxy_to, upstream, caplog):
    proxy = proxy_to(upstream.url, drain_s=1)
    upstream.replies(STREAM_HEAD + TOKEN)
    idle, callers = proxy.connect(), [proxy.connect(), proxy.connect()]
    for caller in callers:
        caller.send(post()).until(TOKEN)
    proxy.stop.set()
    assert idle.file.read() == b""
    assert refuses(proxy.port)
    upstream.requests[0].send(LAST_TOKEN + LAST_CHUNK)
    assert [caller.file.read() for caller in callers] == [LAST_TOKEN + LAST_CHUNK, b""]
    assert [row.finish_reason for row in proxy.rows(2)] == ["stop", "proxy exited"]
    assert "cut off after 1 s: 1;" in caplog.text


def test_a_call_that_meets_the_stop_is_served_and_told_to_go_elsewhere(proxy_to, upstream, monkeypatch):
    proxy = proxy_to(upstream.url, drain_s=60)
    monkeypatch.setattr("laggard.proxy.connection.DRAIN_IDLE_S", 60)
    kept = proxy.connect()
    assert b"close" not in kept.send(post()).response()[0]
    proxy.stop.set()
    soon(lambda: refuses(proxy.port))
    head, body = kept.send(post()).response()
    assert b"Connection: close" in head
    assert body.endswith(LAST_CHUNK)
    assert [row.outcome for row in proxy.rows(2)] == ["completed"] * 2


def test_a_request_that_is_half_sent_is_not_idle(proxy_to, upstream):
    proxy = proxy_to(upstream.url, drain_s=60)
    slow, idle = proxy.connect().send(post()[:20]), proxy.connect()
    idle.send(get()).response()
    proxy.stop.set()
    assert idle.file.read() == b""
    assert slow.send(post()[20:]).response()[1].endswith(LAST_CHUNK)


def test_clients_that_the_kernel_had_queued_are_served(proxy_to, upstream, monkeypatch):
    proxy, busy, free = proxy_to(upstream.url, drain_s=60), threading.Event(), threading.Event()
    monkeypatch.setattr("laggard.proxy.connection.DRAIN_IDLE_S", 60)
    monkeypatch.setattr(Pool, "close_idle", lambda *_, **__: (busy.set(), free.wait()))
    busy.wait()
    callers = [proxy.connect().send(post()) for _ in range(5)]
    proxy.stop.set()
    free.set()
    assert all(caller.response()[1].endswith(LAST_CHUNK) for caller in callers)


def test_its_supervisor_waits_for_the_drain(upstream, tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "STOP_WAIT_S", 0)
    upstream.replies(STREAM_HEAD + TOKEN)
    port = free_port()
    part = supervisor.Part("proxy", Settings(data=str(tmp_path), upstream=upstream.url, proxy_port=port))
    stopping = threading.Thread(target=part.stop)
    part.wait()
    with closing(Caller(port)) as caller:
        caller.send(post()).until(TOKEN)
        stopping.start()
        eventually(lambda: refuses(port))
        upstream.requests[0].send(LAST_TOKEN + LAST_CHUNK)
        assert caller.until(LAST_CHUNK) == LAST_TOKEN + LAST_CHUNK
    stopping.join()


def test_it_serves_for_as_long_as_the_engine_of_a_killed_run(upstream, tmp_path):
    engine = [sys.executable, "-c", "import time; print('serving', flush=True); time.sleep(600)"]
    with socket.create_server(str(tmp_path / "a"), family=socket.AF_UNIX):  # As if another agent ran.
        flags = ["--upstream", upstream.url, "--socket", str(tmp_path / "a")]
        with Laggard(tmp_path, "run", *flags, engine=engine) as run:
            run.wait_for_log("serving")
            proxy = run.part("proxy")
            [served] = set(proxy.parent().children()) - {proxy}
            run.process.kill()
            try:
                with pytest.raises(TimeoutError):
                    eventually(lambda: refuses(run.proxy_port), 0.5)
                with closing(Caller(run.proxy_port)) as caller:
                    assert caller.send(post()).response()[1].endswith(LAST_CHUNK)
            finally:
                served.send_signal(signal.SIGKILL)
            eventually(lambda: refuses(run.proxy_port))
