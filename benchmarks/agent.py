"""The agent's memory and CPU at 200 requests/s, 100 steps/s, 8 ranks and 8 stand-in GPUs."""

import sys
import tempfile
import time
from collections import deque
from pathlib import Path

from benchmarks.figures import against
from lab.process import Laggard, eventually
from laggard.runtime.config.settings import Settings
from laggard.sdk import Recorder
from tests.nvml.standin import StandIn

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


def main(seconds: float) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        gpus = StandIn(Path(scratch, "nvml"), gpus=RANKS)
        with Laggard(Path(scratch), env=gpus.env) as laggard:
            laggard.wait_for_log("laggard: up.")
            agent, began = laggard.part("agent"), time.monotonic()
            cpu_s = sum(agent.cpu_times()[:2])
            sent = serve(Settings(data=str(laggard.data)).socket_path, seconds)
            ended = time.monotonic()
            share = (sum(agent.cpu_times()[:2]) - cpu_s) / (ended - began)
            eventually(lambda: laggard.client.get("report")["requests"] == sent, what="some requests were lost")
            delay_s = time.monotonic() - ended
            [peak] = [line for line in Path(f"/proc/{agent.pid}/status").read_text().splitlines() if "VmHWM" in line]
    mb = int(peak.split()[1]) * 1024 / 1e6
    print(f"Agent, {sent:,} requests in {seconds:.0f} s: {share:.1%} of a core; {against(share < 0.05, 'under 5%')}")
    print(f"  At most {mb:.0f} MB; {against(mb < 100, 'under 100 MB')}")
    print(f"The last request was in the report {delay_s:.1f} s after it ended")


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 30)
