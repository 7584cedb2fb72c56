"""The engine that `benchmarks.agent` plays. It uses only the SDK, so it also runs on the last release."""

import sys
import time
from collections import deque
from pathlib import Path

from laggard.sdk import Recorder

RANKS, BATCH, STEP_S, NEW_PER_STEP = 8, 256, 0.01, 2


def serve(socket: Path, seconds: float) -> int:
    """Each request streams 128 tokens. Returns how many ended."""
    engine = Recorder(socket=socket)
    ranks = [
        Recorder(socket=socket, process=f"worker{rank}").rank(rank, times_collectives=True) for rank in range(RANKS)
    ]
    running, began, steps = deque(), time.monotonic(), round(seconds / STEP_S)
    for number in range(steps):
        new = [engine.request(f"cmpl-{number}-{n}", tenant="acme", prompt_tokens=512) for n in range(NEW_PER_STEP)]
        running += new
        with engine.step({each.id: 1 for each in running}, prefill=[each.id for each in new]) as step:
            for rank in ranks:
                with rank.step(step.number):
                    pass
        for each in running:
            each.chunk()
        while len(running) > (BATCH if number < steps - 1 else 0):
            running.popleft().end()
        time.sleep(max(0, began + (number + 1) * STEP_S - time.monotonic()))
    return steps * NEW_PER_STEP


if __name__ == "__main__":
    print(serve(Path(sys.argv[1]), float(sys.argv[2])), flush=True)
    sys.stdin.read()  # An engine lives on after its last request.
