"""Faults in real vLLM must reach a real Alertmanager in time, and resolve there."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import time
import urllib.request
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from lab import faults
from lab.engine import Engine
from lab.load import Call, play, poisson
from lab.process import eventually, free_port

ALERTMANAGER = "prometheus-alertmanager"
CONFIG = "route: {receiver: nobody}\nreceivers: [{name: nobody}]\n"
RATE = 1.0
SLOWED_MS = 60
HEALTHY_S = 20
WAIT_S = 120
STOPS = {"core": ["engine"], "worker": ["worker1"], "whole engine": ["api", "engine", "worker0", "worker1"]}


class Alertmanager:
    def __init__(self, url: str) -> None:
        self.url, self.seen = url, set()

    def is_ready(self) -> bool:
        try:
            return self.active() == []
        except OSError:
            return False

    def active(self) -> list[dict]:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{self.url}/api/v2/alerts", timeout=10) as response:
            alerts = json.load(response)
        self.seen |= {(alert["labels"]["alertname"], alert["startsAt"]) for alert in alerts}
        return alerts

    async def until(self, name: str, firing: bool) -> tuple[float | None, dict]:
        """The seconds that it took, and the alert."""
        began = time.monotonic()
        while time.monotonic() - began < WAIT_S:
            found = [alert for alert in await asyncio.to_thread(self.active) if alert["labels"]["alertname"] == name]
            if bool(found) == firing:
                return time.monotonic() - began, found[0] if found else {}
            await asyncio.sleep(0.25)
        return None, {}


@contextmanager
def alertmanager(folder: Path) -> Iterator[Alertmanager]:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.yml").write_text(CONFIG)
    address = f"127.0.0.1:{free_port()}"
    flags = [f"--config.file={folder / 'config.yml'}", f"--storage.path={folder}", "--cluster.listen-address="]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen([ALERTMANAGER, *flags, f"--web.listen-address={address}"], stderr=log) as process,
    ):
        try:
            manager = Alertmanager(f"http://{address}")
            eventually(manager.is_ready, what=f"see {log.name}")
            yield manager
        finally:
            process.terminate()


@asynccontextmanager
async def traffic(engine: Engine, seed: int) -> AsyncIterator[None]:
    calls = asyncio.create_task(play(engine, poisson(seed, RATE, 10 * WAIT_S, output=8)))
    try:
        yield
    finally:
        calls.cancel()


async def _slowed_rank(engine: Engine, manager: Alertmanager) -> bool:
    await faults.order(engine, "worker1", do="slow", ms=SLOWED_MS, seconds=2 * WAIT_S)
    fired_s, alert = await manager.until("SlowRank", firing=True)
    await faults.order(engine, "worker1", do="slow", ms=0, seconds=5)
    resolved_s, _ = await manager.until("SlowRank", firing=False)
    named = alert.get("labels", {}).get("rank") == "1" and "rank 1" in alert["annotations"]["culprit"]
    return _told("slowed rank", alert, fired_s, resolved_s, named)


async def _stopped(engine: Engine, manager: Alertmanager, what: str) -> bool:
    pids = [engine.process_ids()[process] for process in STOPS[what]]
    try:
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        fired_s, alert = await manager.until("EngineHung", firing=True)
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
    resolved_s, _ = await manager.until("EngineHung", firing=False)
    return _told(f"stopped {what}", alert, fired_s, resolved_s, fired_s is not None and fired_s <= 30)


async def _blocked_worker(engine: Engine, manager: Alertmanager) -> bool:
    """Nothing is stopped, and the health check passes."""
    blocked = asyncio.create_task(faults.order(engine, "worker0", do="block", ms=35_000))
    fired_s, alert = await manager.until("EngineHung", firing=True)
    await blocked
    resolved_s, _ = await manager.until("EngineHung", firing=False)
    return _told("blocked worker", alert, fired_s, resolved_s, fired_s is not None and fired_s <= 30)


def _told(fault: str, alert: dict, fired_s: float | None, resolved_s: float | None, right: bool) -> bool:
    passed = right and resolved_s is not None
    fired, resolved = ("never" if seconds is None else f"after {seconds:.0f} s" for seconds in (fired_s, resolved_s))
    print(f"{'ok  ' if passed else 'MISS'} {fault}: fired {fired}, resolved {resolved}")
    print(f"     {alert.get('annotations', {}).get('summary', '')}", flush=True)
    return passed


async def _faults(engine: Engine, manager: Alertmanager, seed: int) -> bool:
    await play(engine, [Call(0, 24, 8, "warm")])  # The first steps compile.
    async with traffic(engine, seed):
        await asyncio.sleep(HEALTHY_S)
        passed = [await _slowed_rank(engine, manager), await _blocked_worker(engine, manager)]
        passed += [await _stopped(engine, manager, what) for what in STOPS]
    once = len(manager.seen) == len(passed)
    print(f"{'ok  ' if once else 'MISS'} {len(manager.seen)} alerts for {len(passed)} faults")
    return once and all(passed)


def check_alerts(out: Path, seed: int) -> bool:
    if not shutil.which(ALERTMANAGER):
        print(f"This needs Alertmanager: apt-get install {ALERTMANAGER}")
        return False
    with (
        alertmanager(out / "alertmanager") as manager,
        Engine(out / "engine", ranks=2, laggard_flags=["--webhook", f"alertmanager+{manager.url}"]) as engine,
    ):
        return asyncio.run(_faults(engine, manager, seed))
