"""An engine for tests to start as a program. It records with the SDK, and does what each line of its input says.

python toy_engine.py TENANT [--workers N] [--port N]
"""

import argparse
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

from laggard.sdk import Recorder

COMMAND = [sys.executable, __file__]


def work(rank_number):
    rank = Recorder(process=f"worker{rank_number}").rank(rank_number)
    print(flush=True)
    for line in sys.stdin:
        with rank.step(int(line)):
            pass
        print(flush=True)


class Engine:
    def __init__(self, tenant, workers):
        # The workers come first, as vLLM's do.
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.workers = [subprocess.Popen([*COMMAND, tenant, "--rank", str(rank)], **pipes) for rank in range(workers)]
        for worker in self.workers:
            worker.stdout.readline()
        self.tenant, self.numbers, self.recorder = tenant, itertools.count(), Recorder(engine="toy", model="m")

    def open(self, prompt_tokens=8):
        name = f"{self.tenant}-{os.getpid()}-{next(self.numbers)}"
        request = self.recorder.request(name, tenant=self.tenant, prompt_tokens=prompt_tokens)
        request.phase("queue")
        return request

    def step(self, tokens, prefill=(), seconds=0.002):
        with self.recorder.step(tokens, prefill=prefill) as step:
            time.sleep(seconds)
            for worker in self.workers:
                print(step.number, file=worker.stdin, flush=True)
                worker.stdout.readline()

    def serve(self, requests="1", step_s="0.002"):
        """They arrive together and run one after another, so all but the first queue."""
        for request in [self.open() for _ in range(int(requests))]:
            for tokens in (8, 1, 1, 1):
                self.step({request.id: tokens}, [request.id] if tokens > 1 else [], float(step_s))
                request.chunk()
            request.end()

    def hang(self):
        self.open()

    def handle_sigterm(self):
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))

    def close(self):
        self.recorder.close()

    def fail(self):
        raise RuntimeError("out of cheese")


def serve_metrics(port, waiting):
    class Page(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(f"vllm:num_requests_running 0\nvllm:num_requests_waiting {waiting}\n".encode())

        def log_message(self, *_):
            pass

    threading.Thread(target=HTTPServer(("127.0.0.1", port), Page).serve_forever, daemon=True).start()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("tenant")
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--rank", type=int)
    parser.add_argument("--port", type=int, help="Its metrics page says that this many requests wait")
    args = parser.parse_args()
    if args.rank is not None:
        work(args.rank)
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A test run in the background inherits it ignored.
    if args.port:
        serve_metrics(args.port, waiting=args.port)
    engine = Engine(args.tenant, args.workers)
    for line in sys.stdin:
        action, *arguments = line.split()
        getattr(engine, action)(*arguments)
        print("done", os.getpid(), flush=True)


if __name__ == "__main__":
    main()
