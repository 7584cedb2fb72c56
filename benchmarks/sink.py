"""Another process that swallows what is sent to it: a Unix socket for the recorder, HTTP for OpenTelemetry."""

import socketserver
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Records(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        while self.request.recv(1 << 20):
            pass


class _Spans(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


if __name__ == "__main__":
    records, spans = (
        socketserver.ThreadingUnixStreamServer(sys.argv[1], _Records),
        ThreadingHTTPServer(("127.0.0.1", 0), _Spans),
    )
    threading.Thread(target=records.serve_forever, daemon=True).start()
    print(spans.server_port, flush=True)
    spans.serve_forever()
