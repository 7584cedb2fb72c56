"""Agents and a collector, each on a small disk of its own, and the links between them."""

import contextlib
import os
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from lab.chaos.link import Link
from lab.process import LAGGARD, clean_environment, free_port
from laggard.runtime.folders import write_whole

AGENTS = 3  # With several, the collector writes their batches in groups.
PROXY_AHEAD_S = 360
PROXY_SPOOL_MB = 32  # Its batches are meant to come late, and not to be given up.


class Part:
    def __init__(self, folder: Path, disk_mb: int, command: Sequence[str], **settings: object) -> None:
        """The disk is memory, mounted where only this run can see it."""
        self.data, self.log, self._command = folder, folder.with_suffix(".log"), command
        folder.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={disk_mb}m", "chaos", folder], check=True)
        named = {f"LAGGARD_{name.upper()}": str(value) for name, value in {"data": folder, **settings}.items()}
        self._environment = clean_environment(**named)
        self.is_full, self.own_exits, self._lock = False, 0, threading.Lock()
        self._start()

    def restart(self, after_s: float) -> None:
        with self._lock:
            self._kill()
            time.sleep(after_s)
            self._start()

    def tend(self) -> None:
        """As a supervisor would."""
        if self._lock.acquire(blocking=False):
            if self.process.poll() is not None:
                self.own_exits += 1
                self._start()
            self._lock.release()

    def _start(self) -> None:
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self._command, env=self._environment, stdout=log, stderr=log)

    def _kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def stop(self) -> int:
        self._lock.acquire()  # For good, so that `tend` leaves it stopped.
        self.process.terminate()
        return self.process.wait(300)

    def fill(self) -> None:
        """Takes what is free now. What the part frees later is its own."""
        self.is_full = True
        with (self.data / "filler").open("ab", buffering=0) as filler, contextlib.suppress(OSError):
            os.posix_fallocate(filler.fileno(), 0, max(1, _free_bytes(self.data) - 2**20))
            while True:
                filler.write(bytes(4096))

    def free(self) -> None:
        (self.data / "filler").unlink(missing_ok=True)
        self.is_full = False

    def unmount(self) -> None:
        self._kill()
        subprocess.run(["umount", "--lazy", self.data], check=False)


class Rig:
    def __init__(self, folder: Path, store_mb: int, spool_mb: float) -> None:
        self._clock, self.port = folder / "clock", free_port()
        self.set_clock(0)
        self.link, self.proxy_link = Link(self.port), Link(self.port, "cut")
        command = [*LAGGARD, "collector"]
        self.collector = Part(folder / "collector", store_mb, command, port=self.port, grpc_port=free_port())
        self.sockets = [folder / f"agent{number}.sock" for number in range(AGENTS)]
        self.agents = [_agent(socket, self._clock, self.link, spool_mb) for socket in self.sockets]
        self.proxy_socket, proxy_clock = folder / "edge.sock", folder / "proxy-clock"
        proxy_clock.write_text(str(PROXY_AHEAD_S))
        self.agents.append(_agent(self.proxy_socket, proxy_clock, self.proxy_link, PROXY_SPOOL_MB))

    def set_clock(self, offset_s: int) -> None:
        write_whole(self._clock, str(offset_s).encode())

    def tend(self) -> None:
        for part in (*self.agents, self.collector):
            part.tend()

    def close(self) -> None:
        for part in (*self.agents, self.collector):
            part.unmount()
        self.link.shutdown()
        self.proxy_link.shutdown()


def _agent(socket: Path, clock: Path, link: Link, spool_mb: float) -> Part:
    command = [sys.executable, "-m", "lab.chaos.agent", str(clock)]
    settings = {"collector": f"http://127.0.0.1:{link.server_port}", "spool_mb": spool_mb, "gpu_hz": 0}
    return Part(socket.with_suffix(""), int(spool_mb) + 4, command, socket=socket, replica=socket.stem, **settings)


def _free_bytes(folder: Path) -> int:
    disk = os.statvfs(folder)
    return disk.f_bavail * disk.f_frsize
