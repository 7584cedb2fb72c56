"""A proxy in a thread of the test, with a mock upstream behind it and a list where the agent would be."""

import json
import socket
import threading
import time
from contextlib import ExitStack

import uvloop

from lab.process import free_port
from laggard.agent.assemble import OpenRequest, Sequences, complete, finished_call
from laggard.proxy.service import Proxy
from laggard.records import wire
from laggard.records.rows import PROXY, Process
from laggard.runtime.config.settings import Settings
from laggard.sdk.channel import Channel
from tests.support.upstream import read_body, read_head

CHAT = {"model": "m", "stream": True, "max_tokens": 3}


def soon(check):
    deadline = time.monotonic() + 20
    while not (result := check()):
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return result


def post(body=CHAT, *headers, path="/v1/chat/completions", version="1.1"):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    lines = [f"POST {path} HTTP/{version}", "Host: front", f"Content-Length: {len(body)}", *headers, "\r\n"]
    return "\r\n".join(lines).encode() + body


def get(target="/v1/models", *headers, method="GET"):
    return "\r\n".join([f"{method} {target} HTTP/1.1", "Host: front", *headers, "\r\n"]).encode()


def sent_until_blocked(connection, most=256 << 20):
    sent, timeout_s = 0, connection.gettimeout()
    connection.settimeout(0.2)
    try:
        while sent < most:
            sent += connection.send(bytes(1 << 16))
    except TimeoutError:
        connection.settimeout(timeout_s)
    return sent


class KeptChannel(Channel):
    """Makes rows and traces as the agent does."""

    def __init__(self, _path=None):
        super().__init__(None)
        self.on, self.rows, self.traces, self.events, self._open = True, [], [], [], {}

    def put(self, event, limit=0):
        self.events.append(event)
        if type(event) is wire.Opened:
            self._open.setdefault(event.key, OpenRequest(event))
        elif type(event) is wire.Chunks:
            self._open[event.key].add(event)
        else:
            request = self._open.pop(event.opened.key, None) or OpenRequest(event.opened)
            request.opened = event.opened
            request.add(event.chunks)
            call = finished_call(request, event, Process(0, PROXY), Sequences())
            complete([call], 0)
            self.traces.append(call.trace(0))
            self.rows.append(call.row)
        return True


class Caller:
    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=20)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.file = self.socket.makefile("rb")

    def send(self, data):
        self.socket.sendall(data)
        return self

    def response(self):
        """Its head, and its body as it was sent."""
        head = read_head(self.file)
        return head, read_body(self.file, head)[0]

    def until(self, marker):
        seen = b""
        while marker not in seen:
            data = self.file.read1()
            assert data
            seen += data
        return seen

    def close(self):
        self.file.close()
        self.socket.close()


class Rig(ExitStack):
    def __init__(self, monkeypatch, url, **settings):
        super().__init__()
        self.port, self.channel, self.stop, self.faults = free_port(), KeptChannel(), threading.Event(), []
        self.url = f"http://127.0.0.1:{self.port}"
        monkeypatch.setattr("laggard.proxy.service.Channel", lambda _: self.channel)
        monkeypatch.setattr("laggard.proxy.service.TICK_S", 0.002)
        monkeypatch.setattr("laggard.proxy.service.SWEEP_S", 0.01)
        monkeypatch.setattr("laggard.proxy.connection.DRAIN_IDLE_S", 0)
        monkeypatch.setattr("gc.freeze", lambda: None)
        monkeypatch.setattr(uvloop, "run", self._run_keeping_faults)
        proxy = Proxy(Settings(upstream=url, proxy_port=self.port, **{"drain_s": 1} | settings))
        self.thread = threading.Thread(target=proxy.run, args=(self.stop,), daemon=True)
        self.thread.start()
        self.callback(self._stop)

    def connect(self):
        caller = Caller(self.port)
        self.callback(caller.close)
        return caller

    def ask(self, request):
        return self.connect().send(request).response()

    def rows(self, count=1):
        soon(lambda: len(self.channel.rows) >= count)
        assert len(self.channel.rows) == count
        return self.channel.rows

    def _run_keeping_faults(self, main):
        loop = uvloop.new_event_loop()
        loop.set_exception_handler(lambda _, context: self.faults.append(context))
        loop.run_until_complete(main)
        loop.close()

    def _stop(self):
        self.stop.set()
        self.thread.join()
        assert (self.faults, self.channel.dropped) == ([], 0)
