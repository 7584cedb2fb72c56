import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from lab.process import eventually
from laggard.agent.host import ProcessProbe
from laggard.records.rows import Process

WORKER = Process(0, "worker0", "replica")
V2 = "usage_usec 9\nnr_periods 9\nnr_throttled 3\nthrottled_usec 250\n"


def test_a_stopped_process_is_seen_and_a_dead_one_gives_nothing():
    with subprocess.Popen([sys.executable, "-c", "import os, signal; os.kill(os.getpid(), signal.SIGSTOP)"]) as child:
        probe = ProcessProbe(child.pid)
        sample = eventually(lambda: (found := probe.sample(1, WORKER)).state == "T" and found)
        known = psutil.Process(child.pid)
        assert sample.process_cpu_ns == round(sum(known.cpu_times()[:2]) * 1e9)
        child.kill()
    assert sample.process == "worker0"
    assert sample.pid == child.pid
    assert probe.sample(2, WORKER) is None


@pytest.mark.parametrize(
    ("cgroup", "files", "expected"),
    [
        ("0::/pod/engine", {"sys/fs/cgroup/pod/engine": V2, "sys/fs/cgroup/pod": V2}, 500_000),
        ("0::/../engine", {"proc/PID/root/sys/fs/cgroup": V2, "sys/fs/cgroup": V2.replace("250", "99")}, 250_000),
        ("4:cpu,cpuacct:/e\n0::/", {"sys/fs/cgroup/cpu,cpuacct/e": "nr_throttled 2\nthrottled_time 77"}, 77),
        ("0::/", {"sys/fs/cgroup": "usage_usec 9"}, None),
    ],
)
def test_throttling_comes_from_the_engines_own_cgroup(tmp_path, cgroup, files, expected):
    contents = {f"{folder}/cpu.stat": text for folder, text in files.items()}
    contents["proc/PID/stat"] = Path("/proc/self/stat").read_text()
    for name, text in {**contents, "proc/PID/cgroup": cgroup, "proc/PID/schedstat": "500 70 3"}.items():
        path = tmp_path / name.replace("PID", str(os.getpid()))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    sample = ProcessProbe(os.getpid(), tmp_path).sample(1, WORKER)
    assert sample.throttled_ns == expected
    assert (sample.cpu_ns, sample.runqueue_wait_ns) == (500, 70)
