"""An incident from page to fix. A fault is drawn at random, and looked up only after the advice has been followed."""

import asyncio
import contextlib
import io
import json
import os
import random
import re
import subprocess
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Collection, Iterator
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from lab import faults, run
from lab.engine import Engine
from lab.load import TENANTS, Call, play, poisson
from lab.scenarios import HEAP
from laggard.cli import main as laggard
from laggard.reports.wording import OVERLOAD

# The first is of short requests, since no setting makes a long prompt quick.
OBJECTIVES = ("ttft p95 < 300ms for 5s where shape=0x0", "max_gap p95 < 150ms for 5s")
FLAGS = {"--max-num-seqs": 4, "--max-num-batched-tokens": 4096}
RATE, OUTPUT = 4, 20
HEALTHY_S, WAIT_S = 8, 60
# Several threads, so that one process takes most of a core. Hashing lets go of the interpreter's lock.
HOG = """
import hashlib, os, sys, threading
os.sched_setaffinity(0, map(int, sys.argv[1:]))
def spin(data=bytes(1 << 22)):
    while True: hashlib.sha256(data)
for _ in range(6): threading.Thread(target=spin).start()
"""


@dataclass
class Site:
    """What the person on call can change. A gateway, which the lab only plays, paces the `limited` tenants."""

    folder: Path
    webhook: str
    engine: Engine | None = None
    flags: dict[str, int] = field(default_factory=dict)
    limited: set[str] = field(default_factory=set)
    neighbours: list[subprocess.Popen] = field(default_factory=list)

    def serve_with(self, flags: dict[str, int]) -> None:
        """The data folder stays, and with it the store and the open incidents."""
        if flags != self.flags:
            self.stop()
            ours = ["--webhook", self.webhook, *(word for each in OBJECTIVES for word in ("--slo", each))]
            words = [str(word) for pair in flags.items() for word in pair]
            self.engine, self.flags = (
                Engine(self.folder, small=True, flags=words, laggard_flags=ours).__enter__(),
                flags,
            )
            asyncio.run(play(self.engine, [Call(n / 2, 24, 8, "warm") for n in range(3)]))

    def stop(self) -> None:
        if self.engine:
            self.engine.stop()
        self.engine, self.flags = None, {}

    def says(self, *command: str) -> str:
        with contextlib.redirect_stdout(io.StringIO()) as out:
            laggard([*command, "--collector", self.engine.url])
        return out.getvalue()


@dataclass
class Fault:
    """The label. `stand` goes on for as long as it is awaited, before the fix and after."""

    cause: str
    culprit: str
    stand: Callable[[], Awaitable[None]]


async def _every(seconds: float, action: Callable[[], Awaitable[object]]) -> None:
    async with asyncio.TaskGroup() as tasks:
        while True:
            tasks.create_task(action())
            await asyncio.sleep(seconds)


def _capacity(site: Site) -> float:
    """Requests a second, with every slot full."""
    began = time.monotonic()
    run.check(asyncio.run(play(site.engine, [Call(0, 24, OUTPUT, "warm")] * 4)))
    return 4 / (time.monotonic() - began)


def burst(site: Site, rng: random.Random) -> Fault:
    tenant, count = rng.choice(["echo", *TENANTS]), round(rng.uniform(1.2, 1.6) * _capacity(site))

    def send() -> Awaitable[object]:
        times_s = range(3) if tenant in site.limited else [n / 500 for n in range(count)]
        return play(site.engine, [Call(at_s, 24, OUTPUT, tenant) for at_s in times_s])

    return Fault("queueing", f"tenant {tenant}", lambda: _every(3, send))


def overload(site: Site, rng: random.Random) -> Fault:
    """Everybody sends more, in the usual proportions."""
    more = 1.25 * _capacity(site) - RATE
    return Fault("queueing", OVERLOAD, lambda: _traffic(site, rng, more))


def long_prompts(site: Site, rng: random.Random) -> Fault:
    tenant, tokens = rng.choice(["rag", *TENANTS]), rng.randint(1800, 2400)
    call = Call(0, tokens, 2, tenant)
    return Fault("prefill_stall", f"tenant {tenant}, ", lambda: _every(2, lambda: play(site.engine, [call])))


def collections(site: Site, rng: random.Random) -> Fault:
    process = rng.choice(["engine", "worker0"])

    async def stand() -> None:
        while True:
            await faults.order(site.engine, process, do="collect")
            await asyncio.sleep(0.8)

    asyncio.run(faults.order(site.engine, process, do="heap", objects=HEAP))
    return Fault("gc_pause", f"process {process}", stand)


def neighbour(site: Site, _: random.Random) -> Fault:
    cores = map(str, os.sched_getaffinity(site.engine.process_ids()["worker0"]))
    site.neighbours.append(hog := subprocess.Popen([sys.executable, "-S", "-c", HOG, *cores]))
    return Fault("noisy_neighbour", f"(pid {hog.pid})", asyncio.Event().wait)


FAULTS = {each.__name__: each for each in (burst, overload, long_prompts, collections, neighbour)}


def follow(site: Site, screen: str) -> str:
    """Does what the first screen says, and knows nothing else. It returns what it did."""
    why, fix = (
        " ".join("".join(re.findall(rf"^{title}:.*(?:\n .*)*", screen, re.M)).split()) for title in ("Why", "Fix")
    )
    numbers = {flag: int(value) for flag, value in re.findall(r"(--[\w-]+)(?: to)? (\d+)", fix.partition(". ")[0])}
    tenant = re.search(r"tenant (\w+)", why) if "rate-limit" in fix else None
    if tenant and (not numbers or "still misses" in fix):
        site.limited.add(tenant[1])
        return f"held tenant {tenant[1]} to a call a second"
    if not numbers and (moved := re.search(r"Fix: (Raise|Lower) (--[\w-]+) \(now (\d+)\)", fix)):
        numbers = {moved[2]: 8 * int(moved[3]) if moved[1] == "Raise" else int(moved[3]) // 32}
    if numbers:
        site.serve_with(site.flags | numbers)
        return "restarted with " + " ".join(f"{flag} {value}" for flag, value in numbers.items())
    if "gc.freeze()" in fix and (process := re.search(r"process (\w+)", why)):
        asyncio.run(faults.order(site.engine, process[1], do="freeze"))
        return f"called gc.freeze() in {process[1]}"
    if "Move that process" in fix and (pid := re.search(r"\(pid (\d+)\)", why)):
        for own in (each for each in site.neighbours if each.pid == int(pid[1])):  # Never a stranger's process.
            own.terminate()
            return f"took process {own.pid} off the host"
    return ""


async def _traffic(site: Site, rng: random.Random, rate: float) -> None:
    """One tenant sends two thirds of it."""
    calls = poisson(rng.randrange(10**6), rate, 3 * WAIT_S, output=OUTPUT, sigma=0.2)
    tenants = rng.choices(TENANTS, [4, 1, 1], k=len(calls))
    await play(
        site.engine,
        [Call(it.at_s, it.prompt_tokens, it.output_tokens, by) for it, by in zip(calls, tenants, strict=True)],
    )


def _serve_until(
    site: Site, rng: random.Random, fault: Fault | None, is_done: Callable[[], object], most_s: float
) -> float | None:
    """The seconds that it took."""

    async def serve() -> float | None:
        began = time.monotonic()
        tasks = [asyncio.create_task(each) for each in (_traffic(site, rng, RATE), *([fault.stand()] if fault else []))]
        while not (done := await asyncio.to_thread(is_done)) and time.monotonic() - began < most_s:
            await asyncio.sleep(0.25)
        for task in tasks:
            task.cancel()
        return time.monotonic() - began if done else None

    return asyncio.run(serve())


@contextlib.contextmanager
def _receiver() -> Iterator[tuple[str, list[dict]]]:
    """Its URL, and the alerts on objectives that it has been sent."""
    alerts: list[dict] = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            alerts.extend(each for each in body["alerts"] if "objective" in each["labels"])
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_: object) -> None:
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", alerts
        server.shutdown()


def _incident(site: Site, alerts: list[dict], name: str, rng: random.Random) -> bool:
    site.serve_with(FLAGS)
    alerts.clear()
    _serve_until(site, rng, None, lambda: False, HEALTHY_S)
    was_calm, fault, seen = not alerts, FAULTS[name](site, rng), {}

    def is_paged() -> bool:
        if alerts:
            seen.update(screen=site.says("report"), report=json.loads(site.says("report", "--json")))
        return bool(seen)

    def is_over() -> bool:
        latest = {each["fingerprint"]: each["annotations"].get("ending") for each in list(alerts)}
        return set(latest.values()) == {"recovered"}

    if (fired_s := _serve_until(site, rng, fault, is_paged, WAIT_S)) is None:
        print(f"MISS {name}: no alert in {WAIT_S} s\n{site.says('report', '--since', '1m')}", flush=True)
        return False
    page, opening = alerts[0]["annotations"], " ".join(seen["screen"].partition("\n\n")[0].split())
    print(
        "\n".join(f"  {key}: {page[key]}" for key in ("summary", "cause", "culprit", "advice", "change") if key in page)
    )
    print(seen["screen"], flush=True)
    done = follow(site, seen["screen"])
    recovered_s = _serve_until(site, rng, fault, is_over, WAIT_S) if done else None
    (site.folder / f"{name}.md").write_text(site.says("report", "--markdown"))
    if done.startswith("restarted"):
        print(site.says("compare", "--last-change").partition("\n\nms")[0])
    checks = {
        "calm before": was_calm,
        "what is missed": "Missed: " in opening and alerts[0]["labels"]["objective"] in opening,
        "cause": page.get("cause") == seen["report"]["headline"]["cause"] == fault.cause,
        "culprit": fault.culprit in page.get("culprit", "") and fault.culprit in opening,
        "fix": recovered_s is not None,
    }
    wrong = [what for what, is_right in checks.items() if not is_right]
    recovered = "never recovered" if recovered_s is None else f"recovered after {recovered_s:.0f} s"
    print(f"{'MISS' if wrong else 'ok  '} it was {name} ({fault.cause}, {fault.culprit.strip(', ')})", end=": ")
    print(
        f"paged after {fired_s:.0f} s, {done or 'found no fix'}, {recovered}.",
        *(f"Wrong: {it}." for it in wrong),
        flush=True,
    )
    return not wrong


def check_incidents(out: Path, seed: int, count: int, only: Collection[str] = ()) -> bool:
    """`count` different faults, one after another."""
    rng = random.Random(seed)
    names = [name for name in FAULTS if not only or name in only]
    drawn, passed = rng.sample(names, min(count, len(names))), []
    with _receiver() as (url, alerts):
        site = Site(out, url)
        try:
            for name in drawn:
                passed.append(_incident(site, alerts, name, rng))
                site.limited.clear()
                if not passed[-1]:  # Its fault may still stand.
                    site.stop()
                    site.folder = out / f"after_{name}"  # Its alerts stay open there.
                _end(site.neighbours)
        finally:
            _end(site.neighbours)
            site.stop()
    return bool(passed) and all(passed)


def _end(processes: list[subprocess.Popen]) -> None:
    for process in processes:
        process.terminate()
        process.wait()
