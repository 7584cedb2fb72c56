"""What only a running collector and agent can show."""

import shutil
import socket
import urllib.request
import zlib

import msgspec
import pytest

from lab.process import Laggard
from laggard.runtime.client import Unavailable, opener_for
from laggard.runtime.config.settings import Settings
from tests.formats.public_api import listed
from tests.formats.samples import VERSIONS, content, samples

SPOOL, WIRE, BATCH = (samples(name)[0] for name in ("spool", "wire", "batch"))


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    """It starts on the oldest spool."""
    folder = tmp_path_factory.mktemp("up")
    shutil.copytree(SPOOL / "spool", folder / "data/spool")
    with Laggard(folder, "up", "--gpu-hz", "0") as up:
        up.wait_for_log("laggard: up.")
        up.wait_until(lambda: up.rows("requests"))
        yield up


def test_the_oldest_spool_recorder_and_agent_lose_nothing(running):
    with socket.socket(socket.AF_UNIX) as recorder:
        recorder.connect(str(Settings(data=str(running.data)).socket_path))
        recorder.sendall((WIRE / "lines").read_bytes())
        expected = sorted(row["id"] for sample in (SPOOL, WIRE) for row in content(sample)["requests"])
        running.wait_until(lambda: len(running.rows("requests")) >= len(expected))
    assert sorted(row["id"] for row in running.rows("requests")) == expected
    assert {row["stage"] for row in running.rows("drops")} == {"recorder"}  # Both samples tell of one.
    sent = {name: len(rows) for name, rows in content(BATCH).items()}
    assert running.client.send((BATCH / "batch").read_bytes()) == {"stored": sent, "rejected": 0}


def test_a_newer_batch_is_refused_so_that_its_agent_keeps_it(running):
    batch = zlib.compress(msgspec.msgpack.encode({"version": VERSIONS["batch"] + 1, "records": {"requests": 1}}))
    with pytest.raises(Unavailable, match="upgrade the collector"):
        running.client.send(batch)


def test_the_public_routes_answer(running):
    routes = [(group.split()[1], path) for group, path in listed() if group.startswith("routes")]
    assert routes
    for method, path in routes:
        url, body = f"{running.url}{path}{'?id=r0' * path.endswith('request')}", b"{}" if method == "POST" else None
        with opener_for(url).open(urllib.request.Request(url, body, {"Content-Type": "application/json"})) as answer:
            assert answer.status == 200, path
