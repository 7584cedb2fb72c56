"""Peak memory and time of each command on a recording, and on one that is ten times as long."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.figures import against
from lab.process import LAGGARD, Laggard
from tests.support.recordings import LAP_S, laps, write_lines

MOST = 2
# A child's peak starts from its parent's size, so a small process stands between this one and the command.
_MEASURE = (
    "import os, subprocess, sys; child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL); "
    "_, status, used = os.wait4(child.pid, 0); print(os.waitstatus_to_exitcode(status), used.ru_maxrss)"
)


def cost(*arguments: str | os.PathLike[str]) -> tuple[float, float]:
    """MiB and seconds."""
    began = time.monotonic()
    done = subprocess.run([sys.executable, "-c", _MEASURE, *LAGGARD, *arguments], capture_output=True, text=True)
    status, peak_kib = map(int, done.stdout.split())
    if status not in (0, 1):
        raise SystemExit(done.stderr)
    return peak_kib / 1024, time.monotonic() - began


def costs(folder: Path, minutes: float) -> dict[str, tuple[float, float]]:
    recording = write_lines(folder / "recording", laps(round(minutes * 60 / LAP_S)))
    found = {
        "report": cost("report", recording),
        "explain --all": cost("explain", recording, "--all"),
        "check": cost("check", recording, "--slo", "ttft p99 < 50ms"),
        "compare": cost("compare", recording, recording),
        "whatif": cost("whatif", recording),
    }
    with Laggard(folder / "up") as up:
        up.wait_for_log("laggard: up.")
        found["import"] = cost("import", recording, "--collector", up.url)
        found["export"] = cost("export", folder / "export", "--collector", up.url, "--start", "2020-01-01T00:00:00Z")
    return found | {"report on that export": cost("report", folder / "export")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("minutes", type=float, nargs="?", default=6, help="of the shorter one")
    minutes = parser.parse_args().minutes
    with tempfile.TemporaryDirectory() as scratch:
        short, long = costs(Path(scratch, "short"), minutes), costs(Path(scratch, "long"), 10 * minutes)
    print(f"{minutes:g} and {10 * minutes:g} minutes of 6 requests/s, with steps, 2 ranks, their host and their GPUs")
    for command, (short_mib, short_s) in short.items():
        long_mib, long_s = long[command]
        ratio = long_mib / short_mib
        print(
            f"{command}: {short_mib:.0f} and {long_mib:.0f} MiB, {short_s:.0f} and {long_s:.0f} s; "
            f"{ratio:.2f} times the memory; {against(ratio < MOST, f'under {MOST}')}"
        )


if __name__ == "__main__":
    main()
