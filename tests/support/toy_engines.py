"""Starts toy engines, beside an agent or under `laggard run`."""

import contextlib
import subprocess
from pathlib import Path

import psutil

from lab.process import LAGGARD, clean_environment
from laggard.runtime.config.settings import Settings
from tests.support.toy_engine import COMMAND


class ToyEngine:
    def __init__(self, up, tenant, *flags, run=None, env=None, log: Path | None = None):
        """With `run`, a list of its flags, it is started by `laggard run`, by default on the data folder of `up`."""
        self._up, self.pid, environment = up, None, clean_environment(**(env or {}))
        self._served = 0
        command = [*COMMAND, tenant, *map(str, flags)]
        if run is None:
            environment["LAGGARD_SOCKET"] = str(Settings(data=str(up.data)).socket_path)
        else:
            where = ["--data", str(up.data), "--port", str(up.port), "--no-dashboard"]
            command = [*LAGGARD, "run", *where, *map(str, run), "--", *command]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with log.open("w") if log else contextlib.nullcontext() as errors:
            self.process = subprocess.Popen(command, env=environment, stderr=errors, **pipes)

    def tell(self, line):
        print(line, file=self.process.stdin, flush=True)

    def wait(self):
        self.pid = int(self.process.stdout.readline().split()[1])

    def do(self, line):
        self.tell(line)
        self.wait()

    def requests(self):
        return [row for row in self._up.rows("requests") if f"-{self.pid}-" in row["id"]]

    def replica(self):
        """That of a request which it serves now."""
        self.do("serve")
        self._served += 1
        self._up.wait_until(lambda: len(self.requests()) >= self._served)
        return self.requests()[-1]["replica"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process, contextlib.suppress(psutil.Error):
            children = psutil.Process(self.process.pid).children(recursive=True) if self.process.poll() is None else []
            self.process.terminate()
            self.process.wait(60)
            for child in children:
                child.kill()
