"""`python -m tests.triton.capture` saves the real server's spans again, for the tests that run without it."""

import gzip
import json
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from lab.process import eventually
from tests.triton.server import ENSEMBLE, play, triton

CAPTURES = Path(__file__).parent / "captures"
CAPTURED = ("plain", "batched", "delayed", ENSEMBLE)


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        is_json = "json" in self.headers["Content-Type"]
        export = json.loads(body) if is_json else MessageToDict(ExportTraceServiceRequest.FromString(body))
        self.server.lines.append(json.dumps(export, separators=(",", ":")) + "\n")
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


def capture(receiver, url, model):
    receiver.lines = []
    client_ms = play(url, model)
    eventually(lambda: "".join(receiver.lines).count('"InferRequest"') == len(client_ms))
    (CAPTURES / f"{model}.jsonl.gz").write_bytes(gzip.compress("".join(receiver.lines).encode(), mtime=0))
    return {name: round(ms, 1) for name, ms in client_ms.items()}


def main():
    with HTTPServer(("127.0.0.1", 0), Receiver) as receiver, tempfile.TemporaryDirectory() as folder:
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        with triton(Path(folder), f"http://127.0.0.1:{receiver.server_port}/v1/traces") as url:
            client_ms = {model: capture(receiver, url, model) for model in CAPTURED}
    (CAPTURES / "client_ms.json").write_text(json.dumps(client_ms) + "\n")


if __name__ == "__main__":
    main()
