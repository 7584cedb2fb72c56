"""`make bench`: each benchmark in turn, in a process of its own. Name some to run only those."""

import platform
import subprocess
import sys
import time

import psutil

BENCHMARKS = (
    "recorder",
    "engine",
    "agent",
    "idle",
    "proxy",
    "collector",
    "judges",
    "disk",
    "reports",
    "commands",
    "files",
    "scaling",
    "replay",
)

if __name__ == "__main__":
    print(f"{psutil.cpu_count()} cores, Python {platform.python_version()}, load {psutil.getloadavg()[0]:.1f}")
    failed, first = False, time.monotonic()
    for name in sys.argv[1:] or BENCHMARKS:
        print(f"\n== {name}, at {time.monotonic() - first:.0f} s", flush=True)
        failed |= bool(subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=False).returncode)
    print(f"\nAll in {time.monotonic() - first:.0f} s")
    sys.exit(failed)
