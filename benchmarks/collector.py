"""The collector's CPU from agents' batches to stored verdicts, beside the release's and beside bare Arrow inserts.

Each collector runs in a process of its own, and they take turns. HTTP is left to `soak`.
"""

import argparse
import json
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec

from benchmarks import release, traffic
from benchmarks.figures import against, spread
from laggard.collector.judging.agenda import READY_NS
from laggard.records.evidence import slot_of

REPLICAS, ROUNDS, ROUND_S = 8, 3, 6
WARM_UP_S = 24  # The evidence of a slot reaches back about so far.
LONG_S = 300
STAGES = ("unpack", "store", "judge", "roll up")


def write_traffic(path: Path, replicas: int, seconds: int, lasting_s: int | None = None) -> Path:
    """For each second, each agent's batch in the release's format. Every third second ends as a slot becomes ready."""
    origin_ns = slot_of(time.time_ns() - (seconds + 6) * 10**9) + READY_NS

    def packed(seed: int) -> Iterator[bytes]:
        replica = traffic.Replica(seed, seconds, origin_ns - seed * 37_000_001, lasting_s=lasting_s)
        for number, rows in enumerate(replica.batches(), 1):
            tables = {name: own for name, own in rows.tables() if own}
            body = {"version": 1, "sender": replica.name, "number": number, "records": tables}
            yield zlib.compress(msgspec.msgpack.encode(body), 1)

    path.write_bytes(
        pickle.dumps((origin_ns, list(zip(*(list(packed(seed)) for seed in range(replicas)), strict=True))))
    )
    return path


class Side:
    def __init__(self, process: subprocess.Popen) -> None:
        self._process, self.rounds = process, list[Counter]()

    def ask(self, command: str, first: int = 0, stop: int = 0) -> Counter:
        print(json.dumps([command, first, stop]), file=self._process.stdin, flush=True)
        return Counter(json.loads(self._process.stdout.readline()))

    def cpu_s(self, stages: Sequence[str] = STAGES) -> list[float]:
        """Of each round."""
        return [sum(spent[stage] for stage in stages) for spent in self.rounds]


@contextmanager
def side(name: str, path: Path) -> Iterator[Side]:
    environment = (release.environment() if name == "Release" else dict(os.environ)) | {"OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "benchmarks.collecting", name, path]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
    ) as process:
        yield Side(process)


def play(sides: dict[Side, int], with_bare: Side | None = None) -> None:
    """Each side has the seconds of its traffic that only warm it up."""
    for each, warm_up_s in sides.items():
        each.ask("warm up", 0, warm_up_s - ROUND_S)
        each.ask("collect", warm_up_s - ROUND_S, warm_up_s)
        each.ask("roll up")
    for number in range(ROUNDS):
        for each, warm_up_s in sides.items():
            seconds = warm_up_s + number * ROUND_S, warm_up_s + (number + 1) * ROUND_S
            each.rounds.append(spent := each.ask("collect", *seconds))
            if each is with_bare:
                spent.update(each.ask("insert bare", *seconds))
            if not spent["verdicts"] or spent["without_steps"] > spent["verdicts"] / 10:
                raise SystemExit(f"A round gave too few verdicts from steps: {dict(spent)}")
    for each in sides:  # Once a minute, a collector rolls up the requests of the last.
        rolled_up_s = each.ask("roll up")["roll up"]
        for spent in each.rounds:
            spent["roll up"] = rolled_up_s / ROUNDS


def ratios(ours: list[float], theirs: list[float]) -> list[float]:
    return [one / other for one, other in zip(ours, theirs, strict=True)]


def busy_fleet(folder: Path) -> None:
    path, requests = folder / "fleet", REPLICAS * ROUND_S * traffic.REQUESTS_PER_S
    write_traffic(path, REPLICAS, WARM_UP_S + ROUNDS * ROUND_S)
    with side("Today", path) as today, side("Release", path) as before:
        play({today: WARM_UP_S, before: WARM_UP_S}, with_bare=today)
    print(f"{REPLICAS} replicas at {traffic.REQUESTS_PER_S} requests/s, in {ROUNDS} rounds of {ROUND_S} s.")
    print(f"{'µs a request':14}{'Today':22}The release")
    for name, stages in (*((stage, [stage]) for stage in STAGES), ("in all", STAGES)):
        cells = (spread([s / requests * 1e6 for s in each.cpu_s(stages)], ",.0f") for each in (today, before))
        print("{:14}{:22}{}".format(name, *cells))
    for name, each in (("Today", today), ("The release", before)):
        judged = sum(spent["verdicts"] for spent in each.rounds) / (ROUNDS * requests)
        print(f"{name}: {spread([requests / s for s in each.cpu_s()], ',.0f')} requests/s a core, {judged:.0%} judged")
    of_release, of_bare = ratios(today.cpu_s(), before.cpu_s()), ratios(today.cpu_s(["bare"]), today.cpu_s())
    target = against(statistics.median(of_release) <= 1 / 3, "a third")
    print(f"CPU: {spread(of_release, '.2f')} of the release's; {target}")
    print(f"Bare inserts: {spread([requests / s for s in today.cpu_s(['bare'])], ',.0f')} requests/s a core")
    print(f"  The collector has {spread(of_bare, '.2f')} of that; {against(statistics.median(of_bare) >= 0.5, 'half')}")


def long_requests(folder: Path) -> None:
    warm_up_s, steps = LONG_S + WARM_UP_S, ROUND_S * traffic.STEPS_PER_S
    short = write_traffic(folder / "short", 1, WARM_UP_S + ROUNDS * ROUND_S)
    long = write_traffic(folder / "long", 1, warm_up_s + ROUNDS * ROUND_S, LONG_S)
    with side("Today", short) as usual, side("Today", long) as today, side("Release", long) as before:
        play({usual: WARM_UP_S, today: warm_up_s, before: warm_up_s})
    print("\nOne replica with as many steps, and as many requests in each. CPU a step, and that of judging alone:")
    rows = {"Requests of about a second": usual, f"Requests of {LONG_S} s": today, "  in the release": before}
    for name, each in rows.items():
        cells = (spread([s / steps * 1e6 for s in each.cpu_s(stages)], ",.0f") for stages in (STAGES, ["judge"]))
        print("{:28}{} µs, {} µs".format(name, *cells))
    dearer = ratios(today.cpu_s(), usual.cpu_s())
    target = against(statistics.median(dearer) <= 1, "no dearer")
    print(f"Long requests cost {spread(dearer, '.2f')} times as much; {target}")


def main() -> None:
    parts = {"fleet": busy_fleet, "long": long_requests}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as folder:
        for part in [parts[only]] if only else parts.values():
            part(Path(folder))


if __name__ == "__main__":
    main()
