"""Samples an engine process from outside, which works even while it is stopped or starved."""

import contextlib
import os
import time
from collections.abc import Container
from pathlib import Path

import psutil

from laggard.records.rows import MAX_LABEL_CHARS, HostSample, Process

STARVED = 0.4  # Of its time in the run queue.

_STATES = {"R": "R", "S": "S", "D": "D", "T": "T", "t": "T", "Z": "Z"}
_TICKS_PER_S = os.sysconf("SC_CLK_TCK")

LOOK_EVERY_S = 0.5
MAX_CPU_SHARE = 0.02  # Of the agent's own time, however many processes the host has.
BUSY = 0.15  # Of a core.
MAX_BUSY = 16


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


class Rivals:
    """Names the outside process that takes a starved engine process's CPUs. It looks only while one is starved."""

    def __init__(self) -> None:
        self._cpu_s: dict[int, float] = {}
        self._busy: list[tuple[psutil.Process, float]] = []  # With its share of a core, busiest first.
        self._looked_at, self._wait_s = float("-inf"), LOOK_EVERY_S

    def of(self, pid: int, engine_pids: Container[int | None]) -> str:
        """Its name and pid, never its arguments; "" if none is known."""
        if time.monotonic() - self._looked_at >= self._wait_s:
            self._look()
        try:
            cores = psutil.Process(pid).cpu_affinity()
        except psutil.Error:
            return ""
        for process, share in self._busy:
            with contextlib.suppress(psutil.Error), process.oneshot():
                # Only a main thread's CPU is known. Where other threads do the work, it must be a lot of it.
                at_work = process.status() == psutil.STATUS_RUNNING or share >= 1
                if at_work and process.pid not in engine_pids and process.cpu_num() in cores:
                    name = process.name().encode(errors="replace").decode()
                    return f"{name[: MAX_LABEL_CHARS // 2]} (pid {process.pid})"
        return ""

    def _look(self) -> None:
        now, cpu_before = time.monotonic(), time.thread_time()
        elapsed, before, self._cpu_s, shares = now - self._looked_at, self._cpu_s, {}, {}
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                self._cpu_s[process.pid] = used = sum(process.cpu_times()[:2])
                # An old look says nothing of who is busy now.
                if elapsed < 3 * self._wait_s and (share := (used - before.get(process.pid, used)) / elapsed) >= BUSY:
                    shares[process] = share
        self._busy = sorted(shares.items(), key=lambda pair: -pair[1])[:MAX_BUSY]
        self._looked_at, self._wait_s = now, max(LOOK_EVERY_S, (time.thread_time() - cpu_before) / MAX_CPU_SHARE)
