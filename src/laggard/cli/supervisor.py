"""Runs the parts as child processes, so that one's fault or memory is not another's."""

import contextlib
import errno
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque

from laggard.cli.terminal import say
from laggard.errors import LaggardError
from laggard.records.wire import RUN_ENV
from laggard.runtime.access import check_part
from laggard.runtime.client import client_for
from laggard.runtime.config.settings import Settings, variable
from laggard.runtime.folders import RECORDING_OFF, Locked, locked

SUPERVISED_ENV = "LAGGARD_SUPERVISED"
READY = "laggard-ready"
BUSY = "laggard-busy "  # Begins a line on long work before a part is ready. That part then has no time limit.
START_WAIT_S = 90
STOP_WAIT_S = 12
RESTART_AFTER_S = 3
# Settings that may hold a secret, and the parts that need them. The proxy and the dashboard face other people's input.
_NEEDED_BY = {
    **dict.fromkeys(("write_token", "write_token_file"), ("agent", "collector")),
    **dict.fromkeys(("read_token", "read_token_file"), ("agent", "collector", "dashboard")),
    **dict.fromkeys(("clickhouse", "webhook", "webhook_secret"), ("collector",)),
    "collector": ("agent", "dashboard"),
    "scrape": ("agent",),
}


def agent_listens(settings: Settings) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(str(settings.socket_path)) in (0, errno.EAGAIN)


class Part:
    def __init__(self, name: str, settings: Settings, run: str = "") -> None:
        self.name, self._settings, self._run = name, settings, run
        self.ever_ready = False
        self._stdin, self.lifeline = os.pipe()  # The part stops once no process has `lifeline` open.
        self.start()

    def start(self) -> None:
        self.ready = self.busy = False
        self.exited_at: float | None = None
        self._settled = threading.Event()
        self._last_words: deque[str] = deque(["it stopped without a word"], maxlen=1)
        # Its own group keeps Ctrl-C away, so it outlives the engine's last records. It stops when its stdin ends.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "laggard", self.name],
            env=self._environment(),
            stdin=self._stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0,
            text=True,
            errors="replace",
        )
        threading.Thread(target=self._relay, args=(self._process,), daemon=True).start()

    def _environment(self) -> dict[str, str]:
        withheld = [name for name, parts in _NEEDED_BY.items() if self.name not in parts]
        if self._run and self.name == "agent":
            withheld.append("labels")  # They are this run's engine's, and the agent may come to serve others.
        own = self._settings.as_environment() | dict.fromkeys(map(variable, withheld), "")
        return {**os.environ, **own, SUPERVISED_ENV: "1", RUN_ENV: self._run}

    def _relay(self, process: subprocess.Popen[str]) -> None:
        with process:
            for line in filter(None, map(str.strip, process.stdout or ())):
                if line == READY:
                    self.ready = self.ever_ready = True
                    self._settled.set()
                elif line.startswith(BUSY):
                    say(f"{self.name}: {line.removeprefix(BUSY)}")
                    self.busy = True
                    self._settled.set()
                elif self.ready:
                    say(line.removeprefix("laggard: "))
                else:
                    self._last_words.append(line.removeprefix("laggard: "))
        self.exited_at = time.monotonic()
        self._settled.set()

    def wait(self, timeout_s: float = START_WAIT_S) -> bool:
        """Whether it has started, has failed or is busy by then."""
        return self._settled.wait(timeout_s)

    def require(self) -> None:
        """Waits for it, and raises unless it has started or is busy."""
        self.wait()
        if not (self.ready or (self.busy and not self.exited_at)):
            raise LaggardError(self.failure)

    @property
    def failure(self) -> str:
        return self._last_words[-1] if self.exited_at else f"the {self.name} did not start in time; try again"

    def signal(self, number: int) -> None:
        self._process.send_signal(number)

    def stop(self) -> None:
        self.signal(signal.SIGTERM)
        self.signal(signal.SIGCONT)
        try:
            self._process.wait(STOP_WAIT_S + (self._settings.drain_s if self.name == "proxy" else 0))
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


class Supervisor(contextlib.AbstractContextManager["Supervisor"]):
    def __init__(self, settings: Settings, run: str = "") -> None:
        """`run` is given by `laggard run`, whose proxy and scrapes belong to its engine."""
        self._settings, self._run = settings, run
        self.parts: dict[str, Part] = {}
        self.standing_by = False
        self._next_look = 0.0
        self._held = contextlib.ExitStack()

    def start(self, name: str) -> Part:
        self.parts[name] = Part(name, self._settings, self._run)
        return self.parts[name]

    def start_all(self, stop: threading.Event) -> None:
        """Raises the first failure. The agent comes last, so that it never ships to another's collector."""
        wanted = {"collector": True, "dashboard": self._settings.dashboard, "proxy": self._settings.upstream}
        names = [name for name in wanted if wanted[name]]
        for name in names:
            check_part(name, self._settings)
        self._take_folder()
        collector, *_ = [self.start(name) for name in names]
        collector.require()
        self.start("agent")
        for part in self.parts.values():
            part.require()
        while not (collector.ready or collector.exited_at):  # Meanwhile the agent spools.
            if stop.wait(0.2):
                raise LaggardError("stopped before the collector was ready; it goes on from there at the next start")
        collector.require()

    def start_or_stand_by(self) -> None:
        """Starts the parts without waiting for them, unless another Laggard's agent has this data folder."""
        settings, self._next_look = self._settings, time.monotonic() + RESTART_AFTER_S
        self.standing_by = agent_listens(settings) or not self._take_folder()
        for name, wanted in (("agent", True), ("collector", not settings.collector), ("dashboard", settings.dashboard)):
            if wanted and not self.standing_by:
                self.start(name)

    def _take_folder(self) -> bool:
        """The lock keeps two supervisors from each starting some of the parts. The parts report an unusable folder."""
        try:
            self._held.enter_context(locked(self._settings.data_dir, "supervisor"))
        except LaggardError as error:
            return not isinstance(error, Locked)
        return True

    def report_failures(self, wait_s: float = 0) -> None:
        """Warns once of each part that could not start."""
        for name, part in list(self.parts.items()):
            if part.wait(wait_s) and part.exited_at and not part.ever_ready:
                say(f"warning: the {name} could not start: {part.failure}")
                del self.parts[name]
                if name == "collector" and client_for(self._settings, timeout_s=0.5).is_up():
                    say("warning: records go to the Laggard collector that has that port, not to this data folder")

    def tend(self) -> None:
        """Restarts a part that has run before."""
        self.report_failures()
        if self.standing_by and time.monotonic() > self._next_look:
            self._take_over_if_alone()
        for name, part in self.parts.items():
            wait_s = 0 if name == "proxy" and part.ready else RESTART_AFTER_S  # Requests fail while it is away.
            if part.ever_ready and part.exited_at and time.monotonic() - part.exited_at > wait_s:
                if part.ready:
                    say(f"warning: the {name} stopped; starting it again")
                try:
                    part.start()
                except OSError:
                    part.exited_at = time.monotonic()

    def _take_over_if_alone(self) -> None:
        """An agent that is only being restarted leaves its collector running."""
        if client_for(self._settings, timeout_s=0.2).is_up() and not self._settings.collector:
            self._next_look = time.monotonic() + RESTART_AFTER_S
            return
        with contextlib.suppress(OSError):
            self.start_or_stand_by()
        if not self.standing_by:
            say(f"the other agent has gone, so this one takes over. {self.addresses()}")

    def addresses(self) -> str:
        settings = self._settings
        url = client_for(settings).url
        report = "`laggard report`" if url == Settings().collector_url else f"`laggard report {url}`"
        dashboard = f"Dashboard: {settings.local_url(settings.dashboard_port)}  " if "dashboard" in self.parts else ""
        proxy = f"Proxy: {settings.local_url(settings.proxy_port)}  " if "proxy" in self.parts else ""
        return f"{proxy}{dashboard}In a terminal: {report}"

    def __exit__(self, *_: object) -> None:
        """Each part stops while the next can still take its last records."""
        if dashboard := self.parts.get("dashboard"):
            dashboard.signal(signal.SIGKILL)  # It holds nothing, and a browser could keep it waiting.
        for name in ("proxy", "agent", "collector", "dashboard"):
            if part := self.parts.get(name):
                part.stop()
        # `laggard recording off` lasts through a restart of the agent, but not into the next run.
        if (agent := self.parts.get("agent")) and agent.ever_ready:
            with contextlib.suppress(OSError):
                (self._settings.data_dir / RECORDING_OFF).unlink()
        self._held.close()
