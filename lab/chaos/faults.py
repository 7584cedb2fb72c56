"""The faults, and a seeded order for them. Those of different things overlap."""

import random
import threading
import time
from collections import Counter
from collections.abc import Callable

from lab.chaos.link import Link, State
from lab.chaos.rig import Part, Rig


class Faults:
    def __init__(self, rig: Rig, seed: int, calm_s: float) -> None:
        self._rig, self._calm_s = rig, calm_s
        self.counts: Counter[str] = Counter()
        self.kills_on_a_full_disk = 0
        self._stop = threading.Event()
        tracks: list[dict[str, Callable[[random.Random], None]]] = [
            {"agent killed": lambda rng: self._kill(rng.choice(rig.agents), rng)},
            {"collector killed": lambda rng: self._kill(rig.collector, rng)},
            {
                "link cut": lambda rng: self._break_link(rig.link, "cut", rng.uniform(0.3, 1) * calm_s),
                "answers lost": lambda _: self._break_link(rig.link, "loses answers", 2),
                "bodies torn": lambda _: self._break_link(rig.link, "tears bodies", 1),
            },
            {
                "agent's disk full": lambda rng: self._fill(rng.choice(rig.agents), rng),
                "collector's disk full": lambda rng: self._fill(rig.collector, rng),
            },
            {"proxy's link held": lambda rng: self._break_link(rig.proxy_link, "cut", rng.uniform(1, 2) * calm_s)},
            {"clock stepped": lambda rng: rig.set_clock(rng.choice([-86_400, -3600, -7, 3, 90, 3600]))},
        ]
        self.names = [name for track in tracks for name in track]
        self._threads = [
            threading.Thread(target=self._run, args=(track, random.Random(f"{seed}/{number}")), daemon=True)
            for number, track in enumerate(tracks)
        ]

    def __enter__(self) -> "Faults":
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def _run(self, track: dict[str, Callable[[random.Random], None]], rng: random.Random) -> None:
        while True:
            for name in rng.sample(list(track), len(track)):
                if self._stop.wait(rng.uniform(0.5, 1.5) * self._calm_s / len(track)):
                    return
                track[name](rng)
                self.counts[name] += 1

    def _kill(self, part: Part, rng: random.Random) -> None:
        """While a batch is being stored, if one comes."""
        self._rig.link.delivered.clear()
        self._rig.link.delivered.wait(2)
        time.sleep(rng.uniform(0, 0.2))
        self.kills_on_a_full_disk += part in self._rig.agents and part.is_full
        part.restart(rng.uniform(0, 1))

    def _break_link(self, link: Link, state: State, seconds: float) -> None:
        link.state = state
        self._stop.wait(seconds)
        link.state = "whole"

    def _fill(self, part: Part, rng: random.Random) -> None:
        part.fill()
        self._stop.wait(rng.uniform(0.1, 0.3) * self._calm_s + 1)
        part.free()
