"""Two real SGLang engines, one for prefill and one for decode. As its gateway does, each call goes to both at once."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from lab.process import eventually, free_port
from lab.sglang import Sglang
from tests.engine.calls import call

pytestmark = [pytest.mark.sglang, pytest.mark.timeout(1200)]

ENV = {"LAB_NIXL_ON_CPU": "1", "UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo"}


def test_two_legs_with_one_room_are_one_request(tmp_path):
    port = free_port()

    def start(mode, **env):
        flags = ["--disaggregation-mode", mode, "--disaggregation-transfer-backend", "nixl"]
        flags += ["--disaggregation-bootstrap-port", str(port), "--max-running-requests", "8"]
        flags += ["--disaggregation-decode-retraction-backup", "cpu_tensor"]  # The default needs CUDA.
        return Sglang(tmp_path / mode, flags=flags, laggard_flags=["--replica", mode], env=ENV | env)

    def through_both(room):
        body = {"prompt": list(range(room, room + 300)), "max_tokens": 12}
        body |= {"bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": room}
        began = time.monotonic()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(call, prefill, "/v1/completions", body)
            answer = call(decode, "/v1/completions", body | {"stream": True})
            assert answer.usage["completion_tokens"] == 12
            return answer.id, (time.monotonic() - began) * 1000

    with ExitStack() as running:  # They start at the same time.
        running.callback((decode := start("decode")).stop)
        prefill = running.enter_context(start("prefill", LAGGARD_COLLECTOR=decode.url))
        running.enter_context(decode)
        took_ms = dict(map(through_both, range(1000, 6000, 1000)))

        def judged():
            verdicts = {row["id"]: row for row in decode.rows("verdicts")}
            return verdicts.keys() == took_ms.keys() and verdicts

        verdicts = eventually(judged, 120)
        rows, waits = decode.rows("requests"), decode.rows("waits")
    assert sorted(row["id"] for row in rows) == sorted(took_ms)
    assert {(row["prompt_tokens"], row["output_tokens"]) for row in rows} == {(300, 12)}
    assert {(row["prefill_replica"], row["replica"]) for row in rows} == {("prefill", "decode")}
    shares = [verdicts[name]["latency_ms"] / ms for name, ms in took_ms.items()]
    assert statistics.median(shares) == pytest.approx(1, abs=0.05)
    assert {wait["kind"] for wait in waits} == {"remote_kv"}
    assert "not understood" not in decode.log + prefill.log
