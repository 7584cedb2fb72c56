"""What all the processes of an idle `laggard up` use together, beside the last release: CPU, and writes to the disk."""

import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

from benchmarks import release
from benchmarks.figures import against
from lab.process import Laggard, clean_environment
from laggard.runtime.config.settings import Settings
from laggard.sdk import Recorder

CASES = {"nothing attached": False, "an idle recorder": True}
WARM_UP_S = 45  # An agent rests after 30 s without news.
MAX_SHARE, MAX_GB_A_DAY = 0.015, 0.4


def used(laggard: Laggard) -> tuple[float, int]:
    """CPU seconds and bytes written, until now."""
    root = psutil.Process(laggard.process.pid)
    processes = root, *root.children(recursive=True)
    cpu_s = sum(sum(each.cpu_times()[:4]) for each in processes)
    return cpu_s, sum(each.io_counters().write_bytes for each in processes)


def started(stack: ExitStack, env: dict[str, str], with_recorder: bool) -> Laggard:
    # Not in the temporary folder, which may be in memory.
    folder = stack.enter_context(tempfile.TemporaryDirectory(dir=release.checkout().parent))
    laggard = stack.enter_context(Laggard(Path(folder), env=env, dashboard=True))
    laggard.wait_for_log("laggard: up.")
    if with_recorder:
        recorder = Recorder(socket=Settings(data=str(laggard.data)).socket_path)
        stack.callback(recorder.close)
        laggard.wait_until(lambda: laggard.rows("host"))
    return laggard


def main(seconds: float) -> None:
    """All run at once, so that they meet the same machine."""
    with ExitStack() as stack:
        sources = clean_environment(), release.environment()
        running = [started(stack, env, with_recorder) for with_recorder in CASES.values() for env in sources]
        time.sleep(WARM_UP_S)
        before = list(map(used, running))
        time.sleep(seconds)
        rates = [
            ((cpu_s - first_cpu_s) / seconds, (written - first_written) / seconds * 86_400 / 1e9)
            for (first_cpu_s, first_written), (cpu_s, written) in zip(before, map(used, running), strict=True)
        ]
    for case, (share, gb), (old_share, old_gb) in zip(CASES, rates[::2], rates[1::2], strict=True):
        print(f"Idle `up` with its dashboard and {case}, for {seconds:.0f} s")
        verdict = against(share <= MAX_SHARE, f"{MAX_SHARE:.1%}")
        print(f"  {share:.2%} of a core, the release {old_share:.2%}; {verdict}")
        print(f"  {gb:.2f} GB a day, the release {old_gb:.2f}; {against(gb <= MAX_GB_A_DAY, f'{MAX_GB_A_DAY} GB')}")


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 60)
