"""Checks on the small engine: what recording costs a token, and two faults to judge elsewhere."""

import contextlib
import math
import os
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, median, stdev

import recording
from children import SOCKET, child
from engine import GRAPH_SETTINGS, GRAPH_SIZES, SETTINGS, Engine, Model, Timed
from results import Result, Verdict, guarded

from laggard.sdk import Recorder

USUAL, LOADS, TOO_MANY = 16, (6, 14, 24), 48  # Requests at once. Only the last outgrows the graphs.
TURNS_A_SPELL = 3
MIN_SLOWDOWN = 1.2
MIN_ROUNDS = 5
STANDARD_ERRORS = 2.8  # Student's t at 95% for the fewest rounds, so it is wider with more.
FAULTS = ("A graph miss", "A neighbour process", "The recording")
TOKEN_TIME = "Token time"


@contextlib.contextmanager
def _recorded(model: Model, folder: str) -> Iterator[tuple]:
    """A recorder, its rank, and the switch of the probes, which run in another process as the agent's do."""
    with child("sidecar", folder) as probes:
        recorder = Recorder(engine="gpu-check", model="matmuls", socket=Path(folder, SOCKET))
        recorder.describe(settings=SETTINGS | (GRAPH_SETTINGS if model.device == "cuda" else {}))
        try:
            yield recorder, recorder.rank(0, device=model.device), probes
        finally:
            recorder.close()


def token_time(torch, device: str, rounds: int, turn_s: float, max_us: float) -> Verdict:
    """Each round gives every setup a turn at the same work, in a new order. Only turns of one round are compared."""
    model = Model(torch, device)
    graphs = model.capture()
    with tempfile.TemporaryDirectory() as folder, _recorded(model, folder) as (recorder, rank, probes):
        plain, recorded = Engine(model, graphs), Engine(model, graphs, recorder, rank)
        setups = {"nothing": (plain, False), "recorder": (recorded, False)}
        if device == "cuda":
            sampled = Engine(model, model.capture(rank.sample_collective), recorder, rank)
            setups |= {"recorder and probes": (recorded, True), "recorder and sample_collectives": (sampled, False)}
        requests, order = plain.requests_for(turn_s, USUAL), random.Random(0)
        turns: dict[str, list[list[int]]] = {name: [] for name in setups}
        for _ in range(rounds):
            for name in order.sample(list(setups), len(setups)):
                engine, probed = setups[name]
                probes(probed)
                turns[name].append([step.ns for step in engine.serve(requests, USUAL)])
        if recorder.dropped:
            return False, f"the recorder dropped {recorder.dropped} records, so its cost is not known"
    return compare(turns, max_us)


def compare(turns: dict[str, list[list[int]]], max_us: float) -> Verdict:
    """By means, since a median would hide a stall ten times a second."""
    (_, base), *others = turns.items()
    base_us, lines, lows, highs = fmean(map(fmean, base)) / 1e3, [], [], []
    for name, own in others:
        added = [(fmean(ours) - fmean(theirs)) / 1e3 for ours, theirs in zip(own, base, strict=True)]
        mean, noise = fmean(added), STANDARD_ERRORS * stdev(added) / math.sqrt(len(added))
        lows.append(mean - noise)
        highs.append(mean + noise)
        lines.append(f"{name}: {mean:+.0f} ± {noise:.0f} µs ({mean / base_us:+.1%}), P99 {_p99_ms(own):.2f} ms")
    passed = False if max(lows) > max_us else True if max(highs) <= max_us else None
    head = f"{base_us / 1e3:.2f} ms unrecorded, P99 {_p99_ms(base):.2f} ms, over {len(base)} rounds"
    head += f" (limit +{max_us:g} µs)" + ("; too noisy to tell, so give more --rounds" if passed is None else "")
    return passed, "\n      ".join([head, *lines])


def faults(torch, device: str, turn_s: float, save: Path | None) -> Iterator[Result]:
    """One run gives the evidence for all of FAULTS."""
    run = _FaultyRun(device)
    played = guarded(FAULTS[-1], run.play, torch, TURNS_A_SPELL * turn_s, save)
    for name, check in zip(FAULTS, (run.graph_miss, run.neighbour), strict=False):
        yield guarded(name, check) if run.finished else Result(name, None, "the run did not finish")
    yield played


class _FaultyRun:
    def __init__(self, device: str) -> None:
        self._device, self._on_gpu, self.finished = device, device == "cuda", False

    def play(self, torch, spell_s: float, save: Path | None) -> Verdict:
        model = Model(torch, self._device)
        graphs, served = model.capture(), []
        with tempfile.TemporaryDirectory() as folder:
            with _recorded(model, folder) as (recorder, rank, probes):
                engine = Engine(model, graphs, recorder, rank)
                requests = {load: engine.requests_for(spell_s, load) for load in (*LOADS, USUAL, TOO_MANY)}

                def spell(load: int) -> list[Timed]:
                    served.append((requests[load], steps := engine.serve(requests[load], load)))
                    return steps

                probes(self._on_gpu)
                self._healthy = [step for load in LOADS for step in spell(load)]
                self._too_large = spell(TOO_MANY)
                self._alone, self._pids_alone = spell(USUAL), probes(self._on_gpu)
                with child("neighbour", self._device):
                    self._pids_shared, self._shared = probes(self._on_gpu), spell(USUAL)
                probes(self._on_gpu)
                spell(USUAL)
            self.finished = True
            tables = recording.write(Path(folder), (save or Path(folder)) / "recording")
        steps, timed = sum(len(each) for _, each in served), sum(bool(each["step_ns"]) for each in tables["ranks"])
        counts = {
            "requests": (len(tables["requests"]), sum(count for count, _ in served)),
            "steps": (len(tables["steps"]), steps),
            "steps' times": (timed, steps),
        }
        whole = all(kept == made for kept, made in counts.values()) and bool(tables["gpus"]) == self._on_gpu
        told = ", ".join(f"{kept:,} of {made:,} {name}" for name, (kept, made) in counts.items())
        where = f"judge it with `laggard report {save / 'recording'}`" if save else "--save keeps it"
        return whole, f"{told} and {len(tables['gpus']):,} GPU samples; {where}"

    def graph_miss(self) -> Verdict:
        if not self._on_gpu:
            return None, "a CPU has no graphs"
        *_, smaller, largest = GRAPH_SIZES
        steps = self._healthy + self._too_large
        within = median(step.ns for step in steps if smaller < step.tokens <= largest)
        beyond = median(step.ns for step in steps if step.tokens > largest)
        return beyond >= MIN_SLOWDOWN * within, (
            f"a step takes {within / 1e6:.2f} ms in the largest graph, of {largest} tokens, "
            f"and {beyond / 1e6:.2f} ms above it (least {MIN_SLOWDOWN} times)"
        )

    def neighbour(self) -> Verdict:
        alone, shared = (fmean(step.ns for step in steps) for steps in (self._alone, self._shared))
        told = (
            f"a step takes {alone / 1e6:.2f} ms alone and {shared / 1e6:.2f} ms beside it (least {MIN_SLOWDOWN} times)"
        )
        slowed = shared >= MIN_SLOWDOWN * alone
        if not self._on_gpu:
            return slowed, told
        if len(self._pids_shared) <= len(self._pids_alone):
            return False, f"{told}, but NVML does not list it"
        if os.getpid() not in self._pids_shared:
            return slowed, f"{told}; NVML lists it by another namespace's pid, so a report cannot name it"
        return slowed, f"{told}, and NVML lists it"


def _p99_ms(turns: list[list[int]]) -> float:
    times = sorted(ns for turn in turns for ns in turn)
    return times[len(times) * 99 // 100] / 1e6
