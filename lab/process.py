"""A `laggard up`, `run` or `demo` on free ports and in a folder of its own."""

import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any, TypeVar

import psutil

from laggard.runtime.client import Client

Value = TypeVar("Value")
LAGGARD = (sys.executable, "-m", "laggard")
PORTS = range(10_000, 32_000)  # Below those that the kernel gives out, so no connection takes one before it is used.
_ports = cycle(random.SystemRandom().sample(PORTS, len(PORTS)))


def free_port() -> int:
    for port in islice(_ports, len(PORTS)):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError(f"no port is free in {PORTS}")


def eventually(check: Callable[[], Value], timeout_s: float = 60, what: str = "") -> Value:
    """The first true result."""
    deadline = time.monotonic() + timeout_s
    while not (result := check()):
        if time.monotonic() > deadline:
            raise TimeoutError(what or f"not true after {timeout_s} s")
        time.sleep(0.1)
    return result


def clean_environment(**more: str) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith("LAGGARD_")} | more


class Laggard:
    def __init__(
        self,
        folder: Path,
        command: str = "up",
        *flags: str,
        engine: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        dashboard: bool = False,
        program: Sequence[str] = LAGGARD,
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.data, self.log_path = folder / "data", folder / "laggard.log"
        self.port, self.dashboard_port = free_port(), free_port()
        self.grpc_port, self.proxy_port = free_port(), free_port()
        self.client = Client(f"http://127.0.0.1:{self.port}")
        self.url, self.dashboard_url = self.client.url, f"http://127.0.0.1:{self.dashboard_port}"
        where = ["--data", str(self.data), "--port", str(self.port), "--dashboard-port", str(self.dashboard_port)]
        where += ["--grpc-port", str(self.grpc_port), "--proxy-port", str(self.proxy_port)]
        arguments = [command, *where, *["--no-dashboard"] * (not dashboard), *flags, *["--"] * bool(engine), *engine]
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(
                [*program, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=clean_environment(**(env or {})),
                cwd=folder,
            )

    @property
    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def wait_until(self, check: Callable[[], Value], timeout_s: float = 90) -> Value:
        def alive_and_true() -> Value:
            if not (result := check()) and self.process.poll() is not None:
                raise RuntimeError(f"exited with {self.process.returncode}:\n{self.log[-6000:]}")
            return result

        return eventually(alive_and_true, timeout_s, f"see {self.log_path}")

    def wait_for_log(self, text: str) -> None:
        self.wait_until(lambda: text in self.log)

    def part(self, name: str) -> psutil.Process | None:
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.Error):
                if child.cmdline()[-2:] == ["laggard", name]:
                    return child
        return None

    def rows(self, table: str) -> list[dict[str, Any]]:
        rows, start_ns = [], 0
        while start_ns is not None:
            page = self.client.get("records", table=table, start_ns=start_ns)
            rows, start_ns = rows + page["rows"], page["next_ns"]
        return rows

    def stop(self) -> int:
        children = psutil.Process(self.process.pid).children(recursive=True) if self.process.poll() is None else []
        self.process.send_signal(signal.SIGTERM)
        try:
            return self.process.wait(60)
        finally:
            self.process.kill()
            for child in children:
                with contextlib.suppress(psutil.Error):
                    child.kill()

    def __enter__(self) -> "Laggard":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
