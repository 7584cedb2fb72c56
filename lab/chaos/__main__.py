import argparse
import os
import shutil
import sys
import tempfile
import time
from collections import deque
from contextlib import closing
from pathlib import Path

from lab.chaos.audit import Audit, audit
from lab.chaos.faults import Faults
from lab.chaos.rig import Rig
from lab.process import eventually
from laggard.client import Client
from laggard.sdk import Recorder
from laggard.store.database import Database

STEPS_PER_S = 50
TOKENS = 3
OWN_MOUNTS = ["unshare", "--map-root-user", "--mount"]


def serve(recorder: Recorder, rig: Rig, faults: Faults, requests: int, rate: int) -> int:
    """Plays an engine until that many are served and each fault has struck. Returns how many it served."""
    rank, batches, sent, next_step = recorder.rank(0), deque(), 0, time.monotonic()
    while (more := sent < requests or len(faults.counts) < len(faults.names)) or batches:
        count = min(rate // STEPS_PER_S, requests - sent if sent < requests else 1) if more else 0
        new = [recorder.request(f"r{n}", tenant=f"t{n % 7}", prompt_tokens=n % 900) for n in range(sent, sent + count)]
        sent += count
        if new:
            batches.append(new)
        tokens = {request.id: 1 for batch in batches for request in batch}
        with recorder.step(tokens, prefill=[request.id for request in new]) as step, rank.step(step.number):
            time.sleep(max(0.0, next_step - time.monotonic()))
        next_step = max(next_step + 1 / STEPS_PER_S, time.monotonic())
        for request in (request for batch in batches for request in batch):
            request.chunk()
        for request in batches.popleft() if len(batches) >= TOKENS or not more else ():
            request.end()
        rig.agent.tend()
        rig.collector.tend()
    return sent


def run(rig: Rig, args: argparse.Namespace) -> tuple[Audit, Faults]:
    def tended(done: bool) -> bool:
        rig.agent.tend()
        rig.collector.tend()
        return done

    eventually(lambda: Client(f"http://127.0.0.1:{rig.port}").is_up() and rig.socket.exists(), 120)
    recorder = Recorder(socket=rig.socket, model="chaos")
    with Faults(rig, args.seed, args.calm_s) as faults:
        sent = serve(recorder, rig, faults, args.requests, args.rate)
    eventually(lambda: tended(recorder._channel._ends_safe >= sent), 120, "the agent did not answer for every request")
    recorder.close()
    eventually(lambda: tended(not any(rig.agent.data.glob("spool/0*"))), 600, "the spool did not empty")
    rig.agent.stop()
    rig.collector.stop()
    with closing(Database.embedded(rig.collector.data / "store")) as database:
        return audit(database, sent, rig.link.acknowledged), faults


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m lab.chaos")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--requests", type=int, default=1_000_000)
    parser.add_argument("--rate", type=int, default=2500, help="Requests a second")
    parser.add_argument("--calm-s", type=float, default=30, help="Mean time between two faults of one thing")
    parser.add_argument("--spool-mb", type=float, default=4)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.inside:
        os.execvp(OWN_MOUNTS[0], [*OWN_MOUNTS, sys.executable, "-m", "lab.chaos", "--inside", *sys.argv[1:]])
    folder, began = Path(tempfile.mkdtemp(prefix="chaos-")), time.monotonic()
    with closing(Rig(folder, 300 + args.requests // 400, args.spool_mb)) as rig:
        found, faults = run(rig, args)
    print(f"Seed {args.seed}, {time.monotonic() - began:.0f} s")
    print("Faults:", ", ".join(f"{name} {faults.counts[name]}×" for name in faults.names))
    print(f"Exits of their own: agent {rig.agent.own_exits}, collector {rig.collector.own_exits}")
    print(f"Requests: {found.sent:,} sent, {found.acknowledged:,} acknowledged, {found.stored:,} stored")
    print(
        f"Counted as dropped: {sum(found.dropped.values()):,} {found.dropped}; and {found.detail_dropped:,} of detail"
    )
    print(f"Still without a verdict: {found.unjudged:,}")
    if failures := found.failures(faults.kills_on_a_full_disk):
        print(*(f"FAILED: {each}" for each in failures), f"The logs are in {folder}", sep="\n")
        return 1
    print("Each acknowledged request is stored once, rollups equal the rows, and all the others are counted.")
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
