"""Faults in real vLLM must reach a real Alertmanager in time, and resolve there."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import time
import urllib.request
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import aiohttp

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
HUNG_S = 35  # A hang must fire within 30 s.
STOPS = {"core": ["engine"], "worker": ["worker1"], "whole_engine": ["api", "engine", "worker0", "worker1"]}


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

    async def until(self, name: str, firing: bool, wait_s: float = WAIT_S) -> tuple[float | None, dict]:
        """The seconds that it took, and the alert."""
        began = time.monotonic()
        while time.monotonic() - began < wait_s:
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
async def traffic(engine: Engine, seed: int, groups: int) -> AsyncIterator[None]:
    """Data-parallel engines get calls in turn, so that one that hangs has some waiting."""
    planned = poisson(seed, RATE * groups, 10 * WAIT_S, output=8)
    if groups > 1:
        planned = [replace(call, group=number % groups) for number, call in enumerate(planned)]
    calls = asyncio.create_task(play(engine, planned))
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
    blocked = asyncio.create_task(faults.order(engine, "worker0", do="block", ms=HUNG_S * 1000))
    fired_s, alert = await manager.until("EngineHung", firing=True)
    await blocked
    resolved_s, _ = await manager.until("EngineHung", firing=False)
    return _told("blocked worker", alert, fired_s, resolved_s, fired_s is not None and fired_s <= 30)


async def _hung_group(engine: Engine, manager: Alertmanager) -> bool:
    """The other data-parallel engine goes on, and must not be named."""
    blocked = asyncio.create_task(faults.order(engine, "dp1-worker0", do="block", ms=HUNG_S * 1000))
    fired_s, alert = await manager.until("EngineHung", firing=True, wait_s=HUNG_S)
    await blocked
    resolved_s, _ = await manager.until("EngineHung", firing=False)
    right = fired_s is not None and fired_s <= 30 and alert["labels"].get("engine") == "rank 1"
    return _told("hung data-parallel engine", alert, fired_s, resolved_s, right)


async def _paused(engine: Engine, manager: Alertmanager) -> bool:
    """Calls wait throughout, as they would on an engine that hung."""
    async with aiohttp.ClientSession(engine.api, connector=aiohttp.TCPConnector(force_close=True)) as session:
        (await session.post("/pause", params={"mode": "keep", "clear_cache": "false"})).raise_for_status()
        try:
            probe = asyncio.create_task(play(engine, [Call(0, 24, 8, "acme")]))
            _, alert = await manager.until("EngineHung", firing=True, wait_s=HUNG_S)
            held = not probe.done()
        finally:
            (await session.post("/resume")).raise_for_status()
    await probe
    alert = alert or (await manager.until("EngineHung", firing=True, wait_s=8))[1]
    outcome = alert["annotations"].get("summary", "fired") if alert else "no alert" if held else "it did not pause"
    print(f"{'ok  ' if held and not alert else 'MISS'} paused engine: {outcome}", flush=True)
    return held and not alert


def _told(fault: str, alert: dict, fired_s: float | None, resolved_s: float | None, right: bool) -> bool:
    passed = right and resolved_s is not None
    fired, resolved = ("never" if seconds is None else f"after {seconds:.0f} s" for seconds in (fired_s, resolved_s))
    print(f"{'ok  ' if passed else 'MISS'} {fault}: fired {fired}, resolved {resolved}")
    print(f"     {alert.get('annotations', {}).get('summary', '')}", flush=True)
    return passed


# Each engine's options, and its checks.
ENGINES = {
    "two_ranks": (
        {"ranks": 2},
        {"slowed_rank": _slowed_rank, "blocked_worker": _blocked_worker}
        | {f"stopped_{what}": partial(_stopped, what=what) for what in STOPS},
    ),
    "data_parallel": (
        {"groups": 2, "small": True, "env": {"VLLM_SERVER_DEV_MODE": "1"}},  # Or vLLM has no /pause.
        {"hung_group": _hung_group, "paused": _paused},
    ),
}


async def _faults(engine: Engine, manager: Alertmanager, seed: int, checks: dict, groups: int) -> bool:
    # The first steps compile.
    await play(engine, [Call(0, 24, 8, "warm", group=group if groups > 1 else None) for group in range(groups)])
    passed = []
    async with traffic(engine, seed, groups):
        await asyncio.sleep(HEALTHY_S)
        for name, check in checks.items():
            try:
                passed.append(await check(engine, manager))
            except Exception as error:
                print(f"MISS {name}: {error!r}", flush=True)
                passed.append(False)
    alerting = len(checks.keys() - {"paused"})
    once = len(manager.seen) == alerting
    print(f"{'ok  ' if once else 'MISS'} {len(manager.seen)} alerts for {alerting} faults: {sorted(manager.seen)}")
    return once and all(passed)


def check_alerts(out: Path, seed: int, only: Collection[str] = ()) -> bool:
    """`only` names engines or checks."""
    if not shutil.which(ALERTMANAGER):
        print(f"This needs Alertmanager: apt-get install {ALERTMANAGER}")
        return False
    passed = []
    for name, (options, checks) in ENGINES.items():
        if chosen := {key: check for key, check in checks.items() if not only or {key, name} & set(only)}:
            with (
                alertmanager(out / name / "alertmanager") as manager,
                Engine(out / name, laggard_flags=["--webhook", f"alertmanager+{manager.url}"], **options) as engine,
            ):
                passed.append(asyncio.run(_faults(engine, manager, seed, chosen, options.get("groups", 1))))
    if not passed:
        print(f"No check is called {' or '.join(only)}.")
    return bool(passed) and all(passed)
