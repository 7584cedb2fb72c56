"""The network between agent and collector. It keeps each batch that reached the collector."""

import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Literal

from laggard.records.wire import CLOCK_HEADER

State = Literal["whole", "cut", "tears bodies", "loses answers"]


class Link(ThreadingHTTPServer):
    def __init__(self, collector_port: int, state: State = "whole") -> None:
        super().__init__(("127.0.0.1", 0), _Relay)
        self.collector_port = collector_port
        self.state = state
        self.carried: set[bytes] = set()
        self.acknowledged: set[bytes] = set()
        self.delivered = threading.Event()  # A batch has just reached the collector.
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, *_: object) -> None:
        """Either end may be killed at any time."""


class _Relay(BaseHTTPRequestHandler):
    server: Link

    def do_GET(self) -> None:
        self.do_POST()

    def do_POST(self) -> None:
        link, length = self.server, int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if link.state == "cut":
            return
        collector = http.client.HTTPConnection("127.0.0.1", link.collector_port, timeout=60)
        try:
            sent = body[: len(body) // 2] if link.state == "tears bodies" else body
            collector.request(self.command, self.path, sent, dict(self.headers))
            if len(sent) < length:
                return
            if body:
                link.carried.add(body)
                link.delivered.set()
            response = collector.getresponse()
            answer = response.read()
        finally:
            collector.close()
        if body and response.status == 200:
            link.acknowledged.add(body)
        if link.state == "whole":
            self.send_response(response.status)
            self.send_header("Content-Length", str(len(answer)))
            self.send_header(CLOCK_HEADER, response.headers[CLOCK_HEADER])
            self.end_headers()
            self.wfile.write(answer)

    def log_message(self, *_: object) -> None:
        pass
