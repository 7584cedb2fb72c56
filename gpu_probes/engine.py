"""A small batching engine that replays CUDA graphs. Its model has many short kernels, as an LLM has in decoding."""

import contextlib
import itertools
import random
import time
from dataclasses import dataclass
from typing import NamedTuple

from laggard.records.engines import VLLM
from laggard.sdk import Recorder, Request

GRAPH_SIZES = (1, 2, 4, 8, 16, 24, 32)  # In tokens. A batch is padded to the next, and a larger one has no graph.
MAX_TOKENS = 64
WIDTH = 256
LAYERS = {"cuda": 750, "cpu": 40}
PROMPT_TOKENS = 4
OUTPUT_TOKENS = range(40, 60)
JOINS_A_STEP = 2
SETTINGS = {VLLM.flags["slots"][0]: MAX_TOKENS}
GRAPH_SETTINGS = {"--max-cudagraph-capture-size": GRAPH_SIZES[-1]}

_numbers = itertools.count()


class Model:
    def __init__(self, torch, device: str) -> None:
        self.torch, self.device = torch, device
        self._weights = torch.randn(WIDTH, WIDTH, device=device)
        self._hidden, self._mixed = (torch.zeros(MAX_TOKENS, WIDTH, device=device) for _ in range(2))

    def forward(self, tokens: int, collective=contextlib.nullcontext) -> None:
        hidden, mixed = self._hidden[:tokens], self._mixed[:tokens]
        for _ in range(LAYERS[self.device]):
            self.torch.mm(hidden, self._weights, out=mixed)
            with collective():  # With one GPU, a sum stands where the all-reduce would.
                hidden.add_(mixed)

    def capture(self, collective=contextlib.nullcontext) -> dict:
        """Graphs by size. A CPU has none."""
        graphs = {}
        for size in range(1, MAX_TOKENS + 1):
            self.forward(size)  # Loads the kernels for each size.
            if self.device == "cuda" and size in GRAPH_SIZES:
                graphs[size] = self.torch.cuda.CUDAGraph()
                with self.torch.cuda.graph(graphs[size]):
                    self.forward(size, collective)
        return graphs

    def run(self, tokens: int, graphs: dict) -> None:
        if size := next((size for size in graphs if size >= tokens), None):
            graphs[size].replay()
        else:
            self.forward(tokens)

    def wait(self) -> None:
        if self.device == "cuda":
            self.torch.cuda.synchronize()


class Timed(NamedTuple):
    tokens: int
    ns: int  # From the step before's tokens to this one's.


@dataclass
class _Sequence:
    left: int
    request: Request | None


class Engine:
    """It waits for each step before the next, so no cost of recording hides behind the GPU's work."""

    def __init__(self, model: Model, graphs: dict, recorder: Recorder | None = None, rank=None) -> None:
        self._model, self._graphs, self._recorder, self._rank = model, graphs, recorder, rank

    def serve(self, requests: int, concurrency: int) -> list[Timed]:
        """Until all are done. The same arguments give the same steps."""
        lengths = random.Random(0).choices(OUTPUT_TOKENS, k=requests)
        running: dict[str, _Sequence] = {}
        steps, last_ns = [], time.perf_counter_ns()
        while lengths or running:
            joining = min(JOINS_A_STEP, len(lengths), concurrency - len(running))
            new = dict(self._admit(lengths.pop()) for _ in range(joining))
            tokens = dict.fromkeys(running, 1) | dict.fromkeys(new, PROMPT_TOKENS)
            running |= new
            total = sum(tokens.values())
            self._step(tokens, total, new)
            for name, sequence in list(running.items()):
                sequence.left -= 1
                if sequence.request:
                    _report_token(sequence.request, first=name in new, last=not sequence.left)
                if not sequence.left:
                    del running[name]
            now_ns = time.perf_counter_ns()
            steps.append(Timed(total, now_ns - last_ns))
            last_ns = now_ns
        if self._rank:
            self._rank.idle()
        return steps

    def requests_for(self, seconds: float, concurrency: int) -> int:
        wave_ns = sum(step.ns for step in Engine(self._model, self._graphs).serve(concurrency, concurrency))
        return concurrency * max(1, round(seconds * 1e9 / wave_ns))

    def _admit(self, length: int) -> tuple[str, _Sequence]:
        name, request = f"r{next(_numbers)}", None
        if self._recorder:
            request = self._recorder.request(name, prompt_tokens=PROMPT_TOKENS)
            request.phase("queue")
            request.phase("prefill")
        return name, _Sequence(length, request)

    def _step(self, tokens: dict[str, int], total: int, new: dict) -> None:
        if not self._recorder:
            self._model.run(total, self._graphs)
            self._model.wait()
            return
        with self._recorder.step(tokens, prefill=new) as step:
            step.running, step.waiting = len(tokens), 0
            with self._rank.step(step.number):
                self._model.run(total, self._graphs)
            self._model.wait()


def _report_token(request: Request, first: bool, last: bool) -> None:
    if first:
        request.phase("decode")
    if last:
        request.phase("frontend")
    request.chunk()
    if last:
        request.end()
