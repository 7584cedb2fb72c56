"""Samples an engine process from outside, which works even while it is stopped or starved."""

import contextlib
import os
import re
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

import psutil

from laggard.records.rows import MAX_LABEL_CHARS, HostSample, Process

STARVED = 0.25  # Of its time in the run queue.

MAX_OPEN_FILES = 256

_STATES = {"R": "R", "S": "S", "D": "D", "T": "T", "t": "T", "Z": "Z"}
_THROTTLED = re.compile(r"^throttled_(usec|time) (\d+)", re.MULTILINE)
_PROCESSOR = 36  # Its place in `stat_fields`.
_TICKS_PER_S = os.sysconf("SC_CLK_TCK")

LOOK_EVERY_S = 0.5
MAX_CPU_SHARE = 0.02  # Of the agent's own time, however many processes the host has.
BUSY = 0.03  # Of a core. Many rivals that share one core each get little of it.
MAX_BUSY, MAX_THREADS = 16, 256


class _OpenFile:
    def __init__(self, path: str) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)


_open_file = lru_cache(MAX_OPEN_FILES)(_OpenFile)


def _read_again(path: str) -> str:
    """The file stays open, since opening one in /proc costs more than reading it."""
    try:
        file = _open_file(path)
    except OSError:
        return ""
    try:
        return os.pread(file.descriptor, 8192, 0).decode(errors="replace")
    except OSError:
        _open_file.cache_clear()  # Its process or cgroup has gone, and another may come under the same name.
        return _read(Path(path))


def cgroup_throttled_ns(cpu_stat: str) -> int | None:
    """From cgroup v2 or v1."""
    found = _THROTTLED.search(_read_again(cpu_stat))
    return int(found[2]) * (1000 if found[1] == "usec" else 1) if found else None


class ProcessProbe:
    def __init__(self, pid: int, root: Path = Path("/")) -> None:
        """Raises psutil.Error if the process cannot be seen."""
        self._pid, proc = pid, root / "proc" / str(pid)
        self._stat, self._schedstat = f"{proc}/stat", f"{proc}/schedstat"
        self.started_ns = round(psutil.Process(pid).create_time() * 1e9)
        self.starved = False  # As of the last sample.
        self._last_wait: tuple[int, int] | None = None
        self._cpu_stats = _cpu_stat_files(proc, root)

    def sample(
        self, t_ns: int, process: Process, throttled_ns: Callable[[str], int | None] = cgroup_throttled_ns
    ) -> HostSample | None:
        # This one line has all that psutil would read, at a sixth of its cost.
        if not (stat := _fields(_read_again(self._stat))):
            return None
        sample = HostSample(t_ns, process.process, process.replica, self._pid, _STATES.get(stat[0], ""))
        sample.process_cpu_ns = (int(stat[11]) + int(stat[12])) * 10**9 // _TICKS_PER_S
        # A kernel without scheduler statistics gives zeros.
        if len(scheduler := _read_again(self._schedstat).split()) == 3 and scheduler[2] != "0":
            sample.cpu_ns, sample.runqueue_wait_ns = int(scheduler[0]), int(scheduler[1])
            then_ns, waited_ns = self._last_wait or (t_ns, sample.runqueue_wait_ns)
            self.starved = sample.runqueue_wait_ns - waited_ns > STARVED * (t_ns - then_ns)
            self._last_wait = t_ns, sample.runqueue_wait_ns
        if times := [ns for ns in map(throttled_ns, self._cpu_stats) if ns is not None]:
            sample.throttled_ns = sum(times)
        return sample


def stat_fields(path: Path) -> list[str]:
    """What follows the name in /proc/PID/stat. Nothing if the process is gone."""
    return _fields(_read(path))


def _fields(stat: str) -> list[str]:
    return stat.rpartition(")")[2].split()


def _read(path: Path) -> str:
    try:
        file = os.open(path, os.O_RDONLY)
        try:
            return os.read(file, 8192).decode(errors="replace")
        finally:
            os.close(file)
    except OSError:
        return ""


def _cpu_stat_files(proc: Path, root: Path) -> list[str]:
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
        paths = (f"{folder}/cpu.stat" for folder in folders)
        if files := [path for path in paths if cgroup_throttled_ns(path) is not None]:
            return files
    return []


class _Thread(NamedTuple):
    """Of a busy process."""

    pid: int
    tid: int
    cpu: int  # Where it last ran.
    share: float  # Of a core.
    name: str  # Its process's.


class Rivals:
    """Names the process that takes a starved engine process's CPU. It looks only while one is starved."""

    def __init__(self) -> None:
        self._cpu_s: dict[int, float] = {}
        self._busy: list[_Thread] = []
        self._looked_at, self._wait_s = float("-inf"), LOOK_EVERY_S

    def of(self, pid: int, roles: Mapping[int | None, str]) -> str:
        """An outsider's name and pid, never its arguments, or an engine process's role; "" if none is known."""
        if time.monotonic() - self._looked_at >= self._wait_s:
            self._look()
        try:
            cores, core = os.sched_getaffinity(pid), int(_fields(_read_again(f"/proc/{pid}/stat"))[_PROCESSOR])
        except (OSError, IndexError):
            return ""
        on_its_core: defaultdict[str, float] = defaultdict(float)
        on_its_others: defaultdict[str, float] = defaultdict(float)
        for thread in self._busy:
            is_own = thread.pid in roles
            name = roles.get(thread.pid, thread.name)
            if name and thread.tid != pid and thread.cpu in cores:
                if thread.cpu == core:
                    on_its_core[name] += thread.share
                elif not is_own:  # The engine's own processes are always busy on some core.
                    on_its_others[name] += thread.share
        shares = on_its_core or on_its_others
        return max(shares, key=shares.__getitem__, default="")

    def _look(self) -> None:
        now, cpu_before = time.monotonic(), time.thread_time()
        elapsed, before, self._cpu_s, shares = now - self._looked_at, self._cpu_s, {}, {}
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                self._cpu_s[process.pid] = used = sum(process.cpu_times()[:2])
                # An old look says nothing of who is busy now.
                if elapsed < 3 * self._wait_s and (share := (used - before.get(process.pid, used)) / elapsed) >= BUSY:
                    shares[process] = share
        self._busy = []
        for process in sorted(shares, key=lambda each: -shares[each])[:MAX_BUSY]:
            with contextlib.suppress(psutil.Error, OSError):
                name, cpus = _name_of(process), _cpus_of(process.pid)
                self._busy += [_Thread(process.pid, tid, cpu, shares[process] / len(cpus), name) for tid, cpu in cpus]
        self._looked_at, self._wait_s = now, max(LOOK_EVERY_S, (time.thread_time() - cpu_before) / MAX_CPU_SHARE)


def _cpus_of(pid: int) -> list[tuple[int, int]]:
    """Its threads that are ready to run, or else its main thread, each with the CPU that it is on."""
    tasks = islice(Path(f"/proc/{pid}/task").iterdir(), MAX_THREADS)
    stats = {int(task.name): stat for task in tasks if len(stat := stat_fields(task / "stat")) > _PROCESSOR}
    running = [tid for tid, stat in stats.items() if stat[0] == "R"] or stats.keys() & {pid}
    return [(tid, int(stats[tid][_PROCESSOR])) for tid in running]


def _name_of(process: psutil.Process) -> str:
    name = "Laggard" if _is_laggard(process) else process.name().encode(errors="replace").decode()
    return f"{name[: MAX_LABEL_CHARS // 2]} (pid {process.pid})"


def _is_laggard(process: psutil.Process) -> bool:
    """The kernel calls its parts `python`. A collector also has children that judge."""
    with contextlib.suppress(psutil.Error):
        words = process.cmdline()
        if "--multiprocessing-fork" in words and (parent := process.parent()):
            words = parent.cmdline()
        is_module = ("-m", "laggard") in pairwise(words[:4])
        return process.pid == os.getpid() or is_module or process.name() == "laggard"
    return False
