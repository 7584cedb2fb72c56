import signal
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from lab.engine import VLLM
from lab.process import Laggard, free_port

EXAMPLE = Path(__file__).parents[2] / "examples" / "torch_server.py"
REQUESTS, TOKENS = 24, 12


@pytest.mark.engine
def test_the_example_records_each_request_once_with_both_ranks_and_verdicts(tmp_path):
    port = free_port()

    def call(number):
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/?tokens={TOKENS}", b"word " * (1 + number)) as response:
            assert len(response.readlines()) == TOKENS
            return response.headers["X-Request-Id"]

    command = [str(VLLM.with_name("python")), str(EXAMPLE), "--port", str(port)]
    with Laggard(tmp_path, "run", engine=command, env={"CUDA_VISIBLE_DEVICES": ""}) as laggard:
        laggard.wait_for_log("serving on")
        with ThreadPoolExecutor(12) as clients:
            ids = list(clients.map(call, range(REQUESTS)))
        laggard.wait_until(lambda: laggard.client.is_up() and len(laggard.rows("verdicts")) >= REQUESTS)

        assert sorted(row["id"] for row in laggard.rows("requests")) == sorted(ids)
        assert all(verdict["from_steps"] and verdict["own_ms"] > 0 for verdict in laggard.rows("verdicts"))
        report, steps = laggard.client.get("report"), len(laggard.rows("steps"))
        assert {"queue", "prefill", "decode", "collective"} <= report["latency_ms"].keys()
        assert [(rank["rank"], rank["steps"]) for rank in report["ranks"]] == [(0, steps), (1, steps)]
        assert all(
            row["collectives"] == 2 and row["step_ns"] > row["collective_ns"] > 0 for row in laggard.rows("ranks")
        )
        assert report["dropped"] == {}
        laggard.process.send_signal(signal.SIGINT)
        assert laggard.process.wait(60) == 0
        assert "Traceback" not in laggard.log
