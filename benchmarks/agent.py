"""The agent's memory and CPU at 200 requests/s, 100 steps/s, 8 ranks and 8 stand-in GPUs, beside the last release."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks import release
from benchmarks.agent_load import RANKS
from benchmarks.figures import against
from lab.process import Laggard, clean_environment, eventually
from laggard.runtime.config.settings import Settings
from tests.nvml.standin import StandIn

MAX_RATIO = 4 / 7.8  # The target is 4% of a core where the release takes 7.8%.


class Cost(NamedTuple):
    share: float  # Of a core.
    peak_mb: float
    delay_s: float  # Until the last request was in the report.


def measure(env: dict[str, str], seconds: float) -> Cost:
    with tempfile.TemporaryDirectory() as scratch:
        gpus = StandIn(Path(scratch, "nvml"), gpus=RANKS)
        with Laggard(Path(scratch), env=env | gpus.env) as laggard:
            laggard.wait_for_log("laggard: up.")
            agent, socket = laggard.part("agent"), Settings(data=str(laggard.data)).socket_path
            cpu_s = sum(agent.cpu_times()[:2])
            load = [sys.executable, "-m", "benchmarks.agent_load", str(socket), str(seconds)]
            with subprocess.Popen(load, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as engine:
                sent = int(engine.stdout.readline())
                ended, share = time.monotonic(), (sum(agent.cpu_times()[:2]) - cpu_s) / seconds
                eventually(lambda: laggard.client.get("report")["requests"] == sent, what="some requests were lost")
                delay_s = time.monotonic() - ended
            [peak] = [line for line in Path(f"/proc/{agent.pid}/status").read_text().splitlines() if "VmHWM" in line]
    return Cost(share, int(peak.split()[1]) * 1024 / 1e6, delay_s)


def main(seconds: float) -> None:
    now, old = (measure(env, seconds) for env in (clean_environment(), release.environment()))
    ratio = now.share / old.share
    print(f"Agent, for {seconds:.0f} s: {now.share:.1%} of a core, the release {old.share:.1%}")
    print(f"  {ratio:.2f} of the release's; {against(ratio <= MAX_RATIO, f'{MAX_RATIO:.2f} or less')}")
    print(f"  Peak {now.peak_mb:.0f} MB, the release {old.peak_mb:.0f}; {against(now.peak_mb < 100, 'under 100 MB')}")
    print(f"The last request was in the report {now.delay_s:.1f} s after it ended, in the release {old.delay_s:.1f} s")


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 25)
