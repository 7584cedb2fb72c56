"""Samples an engine process from outside, which works even while it is stopped or starved."""

import os
from pathlib import Path

import psutil

from laggard.records.rows import HostSample, Process

STARVED = 0.4  # Of its time in the run queue.

_STATES = {"R": "R", "S": "S", "D": "D", "T": "T", "t": "T", "Z": "Z"}
_TICKS_PER_S = os.sysconf("SC_CLK_TCK")


class ProcessProbe:
    def __init__(self, pid: int, root: Path = Path("/")) -> None:
        """Raises psutil.Error if the process cannot be seen."""
        self._pid, proc = pid, root / "proc" / str(pid)
        self._stat, self._schedstat = proc / "stat", proc / "schedstat"
        self.started_ns = round(psutil.Process(pid).create_time() * 1e9)
        self.starved = False  # As of the last sample.
        self._last_wait: tuple[int, int] | None = None
        self._cpu_stats = _cpu_stat_files(proc, root)

    def sample(self, t_ns: int, process: Process) -> HostSample | None:
        # This one line has all that psutil would read, at a sixth of its cost.
        if not (stat := stat_fields(self._stat)):
            return None
        sample = HostSample(t_ns, process.process, process.replica, self._pid, _STATES.get(stat[0], ""))
        sample.process_cpu_ns = (int(stat[11]) + int(stat[12])) * 10**9 // _TICKS_PER_S
        # A kernel without scheduler statistics gives zeros.
        if len(scheduler := _read(self._schedstat).split()) == 3 and scheduler[2] != "0":
            sample.cpu_ns, sample.runqueue_wait_ns = int(scheduler[0]), int(scheduler[1])
            then_ns, waited_ns = self._last_wait or (t_ns, sample.runqueue_wait_ns)
            self.starved = sample.runqueue_wait_ns - waited_ns > STARVED * (t_ns - then_ns)
            self._last_wait = t_ns, sample.runqueue_wait_ns
        if times := [ns for ns in map(_throttled_ns, self._cpu_stats) if ns is not None]:
            sample.throttled_ns = sum(times)
        return sample


def stat_fields(path: Path) -> list[str]:
    """What follows the name in /proc/PID/stat. Nothing if the process is gone."""
    return _read(path).rpartition(")")[2].split()


def _read(path: Path) -> str:
    try:
        file = os.open(path, os.O_RDONLY)
        try:
            return os.read(file, 8192).decode(errors="replace")
        finally:
            os.close(file)
    except OSError:
        return ""


def _throttled_ns(cpu_stat: Path) -> int | None:
    """From cgroup v2 or v1."""
    words = _read(cpu_stat).split()
    values = dict(zip(words[::2], words[1::2], strict=False))
    if "nr_throttled" not in values:
        return None
    return int(values["throttled_usec"]) * 1000 if "throttled_usec" in values else int(values.get("throttled_time", 0))


def _cpu_stat_files(proc: Path, root: Path) -> list[Path]:
    """The process's cgroup and those above it, since a quota on any of them throttles it."""
    for line in sorted(_read(proc / "cgroup").splitlines(), reverse=True):  # v1's lines before v2's "0::".
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount, parts = Path("sys/fs/cgroup", controllers), Path(group).parts[1:]
        if ".." not in parts and (root / mount).joinpath(*parts).is_dir():
            folders = [(root / mount).joinpath(*parts[:depth]) for depth in range(len(parts) + 1)]
        else:
            folders = [proc / "root" / mount]  # In another container, its own view of the tree starts at its group.
        if files := [folder / "cpu.stat" for folder in folders if _throttled_ns(folder / "cpu.stat") is not None]:
            return files
    return []
