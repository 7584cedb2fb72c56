"""The network between agent and collector. It keeps each batch that the collector acknowledged."""

import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Literal

State = Literal["whole", "cut", "tears bodies", "loses answers"]


class Link(ThreadingHTTPServer):
    def __init__(self, collector_port: int) -> None:
        super().__init__(("127.0.0.1", 0), _Relay)
        self.collector_port = collector_port
        self.state: State = "whole"
        self.acknowledged: list[bytes] = []
        self.delivered = threading.Event()  # A batch has just reached the collector.
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, *_: object) -> None:
        """Either end may be killed at any time."""


class _Relay(BaseHTTPRequestHandler):
    server: Link

    def do_POST(self) -> None:
        link, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if link.state == "cut":
            return
        collector = http.client.HTTPConnection("127.0.0.1", link.collector_port, timeout=60)
        try:
            torn = link.state == "tears bodies"
            collector.request("POST", self.path, body[: len(body) // 2] if torn else body, dict(self.headers))
            if torn or len(body) < int(self.headers["Content-Length"]):
                return
            link.delivered.set()
            response = collector.getresponse()
            answer = response.read()
        finally:
            collector.close()
        if response.status == 200:
            link.acknowledged.append(body)
        if link.state == "whole":
            self.send_response(response.status)
            self.send_header("Content-Length", str(len(answer)))
            self.end_headers()
            self.wfile.write(answer)

    def log_message(self, *_: object) -> None:
        pass
