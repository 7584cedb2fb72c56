"""A batching server on two ranks, recorded with Laggard's SDK. The lines that record end in `# SDK`.

    laggard run -- python examples/torch_server.py
    curl -N 'http://127.0.0.1:8000/?tokens=20' -d 'any prompt'
    laggard report

With two GPUs it uses NCCL, and CUDA events time the ranks. Otherwise it uses gloo on the CPU.
"""

import argparse
import contextlib
import multiprocessing
import os
import queue
import signal
import tempfile
import threading
import time
import uuid
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import torch
import torch.distributed as dist

from laggard.sdk import Recorder  # SDK

RANKS, LAYERS, WIDTH, VOCABULARY = 2, 2, 512, 256
MAX_BATCH, MAX_TOKENS = 8, 4096


class Shard:
    """One rank's slice of each layer of a tiny model with random weights. Its tokens are bytes."""

    def __init__(self, number, meeting_file, recorder, lag_s=0.0):
        on_gpus = torch.cuda.device_count() >= RANKS
        self.device, self.lag_s = f"cuda:{number}" if on_gpus else "cpu", lag_s
        if on_gpus:
            torch.cuda.set_device(self.device)
        torch.set_num_threads(1)
        dist.init_process_group("nccl" if on_gpus else "gloo", f"file://{meeting_file}", rank=number, world_size=RANKS)
        torch.manual_seed(0)
        self.embedding = torch.randn(VOCABULARY, WIDTH).to(self.device)
        self.layers = (torch.randn(RANKS, LAYERS, 2, WIDTH, WIDTH)[number] / WIDTH**0.5).to(self.device)
        self.rank = recorder.rank(number, device=self.device, times_collectives=True)  # SDK

    def next_tokens(self, step_number, tokens):
        with self.rank.step(step_number):  # SDK
            if self.lag_s:
                time.sleep(self.lag_s)
            hidden = self.embedding[torch.tensor(tokens, device=self.device)]
            for up, down in self.layers:
                hidden = (hidden @ up).relu() @ down
                with self.rank.collective():  # SDK
                    dist.all_reduce(hidden)
            return (hidden @ self.embedding.T).argmax(dim=1).tolist()


@dataclass
class Job:
    id: str
    unread: list[int]  # The prompt, and after that the last token.
    left: int
    output: queue.SimpleQueue = field(default_factory=queue.SimpleQueue)


def schedule(waiting, shard, to_rank_1, recorder):
    """Continuous batching: each step gives every running job one token, and newcomers join between steps."""
    running = []
    while True:
        newcomers = []
        while len(running) < MAX_BATCH and not (running and waiting.empty()):
            running.append(waiting.get())
            newcomers.append(running[-1].id)
        with recorder.step({job.id: len(job.unread) for job in running}, prefill=newcomers) as step:  # SDK
            step.running, step.waiting = len(running), waiting.qsize()  # SDK
            work = step.number, [token for job in running for token in job.unread]
            to_rank_1.send(work)
            predicted = shard.next_tokens(*work)
        last = -1
        for job in running:
            last += len(job.unread)
            job.unread, job.left = [predicted[last]], job.left - 1
            job.output.put(predicted[last])
        running = [job for job in running if job.left > 0]


def follow(from_rank_0, meeting_file, lag_s):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with contextlib.closing(Recorder(process="worker1")) as recorder, contextlib.suppress(EOFError):  # SDK
        shard = Shard(1, meeting_file, recorder, lag_s)
        while True:
            shard.next_tokens(*from_rank_0.recv())


def http_server(port, waiting, recorder):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            sizes = self.headers["Content-Length"] or "", parse_qs(urlsplit(self.path).query).get("tokens", ["16"])[0]
            if not all(size.isdecimal() and 0 < int(size) <= MAX_TOKENS for size in sizes):
                self.send_error(400, f"Give a prompt of 1 to {MAX_TOKENS} bytes, and ask for 1 to {MAX_TOKENS} tokens")
                return
            prompt_tokens, output_tokens = map(int, sizes)
            job = Job(f"req-{uuid.uuid4().hex[:12]}", list(self.rfile.read(prompt_tokens)) or [0], output_tokens)
            with recorder.request(job.id, prompt_tokens=prompt_tokens) as request:  # SDK
                request.phase("queue")  # SDK
                waiting.put(job)
                try:
                    self.send_response(200)
                    self.send_header("X-Request-Id", job.id)
                    self.end_headers()
                    for _ in range(output_tokens):
                        self.wfile.write(b"%d\n" % job.output.get())
                        request.chunk()  # SDK
                except ConnectionError:
                    job.left = 0
                    request.end("cancelled")  # SDK

        def log_message(self, *_):
            pass

    ThreadingHTTPServer.request_queue_size = 128
    return ThreadingHTTPServer(("127.0.0.1", port), Handler)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--lag-ms", type=float, default=0, help="slow rank 1 by this much a step, to see it named")
    args = parser.parse_args()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    recorder = Recorder(engine="torch-example", model="tiny")  # SDK
    waiting, processes = queue.SimpleQueue(), multiprocessing.get_context("spawn")
    server = http_server(args.port, waiting, recorder)
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(KeyboardInterrupt):
        meeting_file, (from_rank_0, to_rank_1) = f"{folder}/ranks", processes.Pipe(duplex=False)
        processes.Process(target=follow, args=(from_rank_0, meeting_file, args.lag_ms / 1000)).start()
        with to_rank_1:
            shard = Shard(0, meeting_file, recorder)
            threading.Thread(target=server.serve_forever, daemon=True).start()
            print(f"serving on http://127.0.0.1:{args.port}", flush=True)
            try:
                schedule(waiting, shard, to_rank_1, recorder)
            finally:
                dist.destroy_process_group()


if __name__ == "__main__":
    main()
