import argparse
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from lab.chaos import replay
from lab.chaos.audit import Audit, audit
from lab.chaos.engine import Engine, Proxy
from lab.chaos.faults import Faults
from lab.chaos.rig import Rig
from lab.process import eventually
from laggard.records.summary import TimeRange
from laggard.records.times import SECOND
from laggard.runtime.client import Client
from laggard.runtime.config.settings import Settings
from laggard.store.opening import opened

STEPS_PER_S = 50
OWN_MOUNTS = ["unshare", "--map-root-user", "--mount"]


def serve(engines: list[Engine], rig: Rig, faults: Faults, requests: int, rate: int) -> None:
    """Until that many are served and each fault has struck."""
    sent, next_step = 0, time.monotonic()
    while sent < requests or len(faults.counts) < len(faults.names):
        for engine in engines:
            count = min(-(-rate // (STEPS_PER_S * len(engines))), max(1, requests - sent))
            engine.step(range(sent, sent := sent + count))
        time.sleep(max(0.0, next_step - time.monotonic()))
        next_step = max(next_step + 1 / STEPS_PER_S, time.monotonic())
        rig.tend()
    for engine in engines:
        engine.finish()


def run(rig: Rig, args: argparse.Namespace) -> tuple[int, Faults]:
    """Returns how many views of calls were sent."""

    def wait_until(what: str, done: Callable[[], object], timeout_s: float = 120) -> None:
        eventually(lambda: rig.tend() or done(), timeout_s, f"not so after {timeout_s} s: {what}")

    wait_until("the collector answers", Client(f"http://127.0.0.1:{rig.port}").is_up)
    wait_until("the agents listen", lambda: all(map(Path.exists, [*rig.sockets, rig.proxy_socket])))
    proxy = Proxy(rig.proxy_socket)
    engines = [Engine(socket, proxy) for socket in rig.sockets]
    witnesses = [*engines, proxy]
    with Faults(rig, args.seed, args.calm_s) as faults:
        serve(engines, rig, faults, args.requests, args.rate)
    wait_until("the agents answer for every request", lambda: all(each.is_answered_for for each in witnesses))
    for witness, agent in zip(witnesses, rig.agents, strict=True):
        witness.recorder.close()
        wait_until("the spool is empty", lambda data=agent.data: not any(data.glob("spool/0*")), 600)
        agent.stop()
    rig.collector.stop()
    return sum(each.seen for each in witnesses), faults


def examine(rig: Rig, sent: int, run: TimeRange, in_order: Path) -> Audit:
    carried = rig.link.carried | rig.proxy_link.carried
    acknowledged = rig.link.acknowledged | rig.proxy_link.acknowledged
    with opened(Settings(data=str(rig.collector.data)), capped=False) as database:
        replay.catch_up(database)
        found = audit(database, sent, acknowledged, run)
        # A batch that was only in a killed agent's memory is never sent again, and may be stored in part.
        replay.feed(database, carried - acknowledged)
        replay.catch_up(database)
        answers = replay.answers(database)
    with opened(Settings(data=str(in_order)), capped=False) as database:
        replay.feed(database, carried)
        replay.catch_up(database)
        found.unlike_in_order = replay.differing(answers, replay.answers(database))
    return found


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m lab.chaos")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--requests", type=int, default=200_000)
    parser.add_argument("--rate", type=int, default=1000, help="Requests a second")
    parser.add_argument("--calm-s", type=float, default=30, help="Mean time between two faults of one thing")
    parser.add_argument("--spool-mb", type=float, default=1)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.inside:
        os.execvp(OWN_MOUNTS[0], [*OWN_MOUNTS, sys.executable, "-m", "lab.chaos", "--inside", *sys.argv[1:]])
    folder, began_ns = Path(tempfile.mkdtemp(prefix="chaos-")), time.time_ns()
    with closing(Rig(folder, 300 + args.requests // 400, args.spool_mb)) as rig:
        sent, faults = run(rig, args)
        found = examine(rig, sent, TimeRange(began_ns, time.time_ns()), folder / "in-order")
        if failures := found.failures(faults.kills_on_a_full_disk):
            shutil.copytree(rig.collector.data / "store", folder / "store", symlinks=True)
    print(f"Seed {args.seed}, {(time.time_ns() - began_ns) / SECOND:.0f} s")
    print("Faults:", ", ".join(f"{name} {faults.counts[name]}×" for name in faults.names))
    print(f"Exits of their own: {sum(part.own_exits for part in (*rig.agents, rig.collector))}")
    print(f"Views of calls: {found.sent:,} sent, {found.acknowledged:,} acknowledged, {found.stored:,} stored")
    print(
        f"Counted as dropped: {sum(found.dropped.values()):,} {found.dropped}; and {found.detail_dropped:,} of detail"
    )
    print(f"Requests that the proxy's late view was joined to: {found.joined:,}")
    if failures:
        print(*(f"FAILED: {each}" for each in failures), f"The logs and both stores are in {folder}", sep="\n")
        return 1
    print("Each acknowledged request is stored once and at its true time, and all the others are counted.")
    print("The rollups equal the rows, and the same rows in order give the same requests, verdicts and report.")
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
