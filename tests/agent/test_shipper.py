"""A real shipper and spool, and a collector that a test plays."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from lab.process import eventually
from laggard.agent.clock import Clock
from laggard.agent.shipper import Shipper
from laggard.agent.spool import Spool
from laggard.records.rows import Records, Request
from laggard.records.times import SECOND
from laggard.records.wire import CLOCK_HEADER
from laggard.runtime import codec
from laggard.runtime.client import Client

TAKEN, REFUSED = (200, {"stored": {}}), (400, {"laggard_error": "no"})


class Collector(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(403)  # As a proxy that passes only batches does.

    def do_POST(self):
        rig, records = self.server.rig, codec.unpack(self.rfile.read(int(self.headers["Content-Length"]))).records
        status, answer = rig.answer([row.id for row in records.requests]) if records else TAKEN
        if status == 200 and records:
            rig.taken.append(records)
        self.send_response(status)
        self.send_header(CLOCK_HEADER, str(time.time_ns()))
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


class Rig:
    def __init__(self, folder, port):
        self.spool, self.client = Spool(folder, 10**7), Client(f"http://127.0.0.1:{port}")
        self.clock, self.made, self.taken = Clock(), 0, []

    def make(self, batches):
        for _ in range(batches):
            now_ns, self.made = self.clock.now_ns(), self.made + 1
            self.spool.add(Records([Request(str(self.made), now_ns, now_ns)]), {}, now_ns, self.clock.setting)

    def ship(self, answer=lambda _ids: TAKEN):
        """Returns the ids of each call that was taken."""
        self.answer, shipper = answer, Shipper(self.spool, self.client, self.clock)
        try:
            eventually(lambda: self.spool.is_empty)
        finally:
            shipper.stop(5)
        return [[row.id for row in records.requests] for records in self.taken]


@pytest.fixture
def rig(tmp_path):
    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        server.rig = Rig(tmp_path, server.server_port)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server.rig
        server.shutdown()


def test_it_keeps_up_with_a_collector_that_takes_a_call_for_each_two_batches_made(rig):
    waiting = []

    def slowly(_ids):
        waiting.append(rig.made - sum(len(records.requests) for records in rig.taken))
        rig.make(2 * (len(waiting) < 10))
        return TAKEN

    rig.make(150)
    calls = rig.ship(slowly)
    assert [name for call in calls for name in call] == [str(number + 1) for number in range(168)]
    assert waiting == [150, 92, 34, *[2] * 7]


def test_a_refused_batch_loses_only_itself(rig):
    rig.make(4)
    assert rig.ship(lambda ids: REFUSED if "2" in ids else TAKEN) == [["1"], ["3"], ["4"]]
    rig.make(2)
    assert rig.ship()[-1] == ["5", "6"]
    assert [(drop.stage, drop.requests) for records in rig.taken for drop in records.drops] == [("collector", 1)]


def test_a_proxy_that_limits_the_size_of_calls_costs_no_batch(rig):
    rig.make(3)
    assert rig.ship(lambda ids: (413, "too large") if ids[1:] else TAKEN) == [["1"], ["2"], ["3"]]


def test_the_time_is_learned_before_the_first_rows_go_even_if_only_batches_pass(rig):
    rig.clock, began_ns = Clock(epoch_ns=lambda: time.time_ns() - 86_400 * SECOND), time.time_ns()
    rig.make(1)
    rig.ship()
    assert round((rig.taken[0].requests[0].end_ns - began_ns) / (3600 * SECOND)) == 0
