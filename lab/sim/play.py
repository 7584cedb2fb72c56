"""Plays scenarios, in the engine's venv: `python -m lab.sim.play OUT SEED NAME...`."""

import asyncio
import gc
import heapq
import json
import logging
import random
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from operator import attrgetter, itemgetter
from pathlib import Path

from vllm.config import ModelConfig

from lab.sim import gpu, processes
from lab.sim.engine import Engine, config_of
from lab.sim.front_end import FrontEnd
from lab.sim.labels import labels
from lab.sim.plan import Plan, Run
from lab.sim.scenarios import draw
from laggard.engines.vllm import register
from laggard.engines.vllm.plugin import plugin

MAX_OVERTIME_S = 120
MODEL = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "max_position_embeddings": 2**18}


async def play(plan: Plan, model: ModelConfig, rng: random.Random, wire_file: Path) -> Run:
    """A coroutine only because the front end's hooks look for a running loop."""
    run, everyone, order = Run(), [], count()
    first, last = min(call.at for call in plan.calls), max(call.at for call in plan.calls)

    def spawn(cpu_share: float) -> processes.Process:
        everyone.append(processes.Process(100 + len(everyone), first - 1, cpu_share))
        return everyone[-1]

    def submit(call, request) -> None:
        engines[call.group].inbox.append((front.process.now + gpu.MESSAGE_S, request))

    configs = [config_of(plan, model, group) for group in range(plan.groups)]
    front = FrontEnd(configs[0], spawn(0.2), submit, run, rng)
    engines = [Engine(plan, config, spawn, front.calls.__getitem__, run, rng) for config in configs]
    events = sorted((call.at, next(order), front.arrive, call) for call in plan.calls)
    while (engine := min(engines, key=attrgetter("due"))).due < float("inf") or events:
        if events and events[0][0] <= engine.due:
            at, _, handle, message = heapq.heappop(events)
            front.process.wait_until(at)
            handle(message)
        elif engine.due > last + MAX_OVERTIME_S:
            raise RuntimeError(f"{wire_file.stem} does not end")
        else:
            for outputs in engine.step():
                heapq.heappush(events, (engine.process.now + gpu.MESSAGE_S, next(order), front.hear, outputs))
    _write(wire_file, everyone, rng)
    return run


def _write(path: Path, everyone: list[processes.Process], rng: random.Random) -> None:
    """Each line is a time, a pid, and what that process sent then."""
    end, lines = max(process.now for process in everyone), []
    for process in everyone:
        process.flush()
        if error := process.recorder._channel.last_error:
            raise RuntimeError(f"a hook of Laggard's failed in {path.stem}") from error
        lines += [(ns, process.pid, line) for ns, line in (*process.lines, *process.host_samples(end, rng))]
        process.recorder.close()
    path.write_bytes(b"".join(b"%d %d %s" % line for line in sorted(lines, key=itemgetter(0))))


@contextmanager
def simulator() -> Iterator[ModelConfig]:
    """Takes over this process's clocks and CUDA for good."""
    logging.disable(logging.WARNING)  # vLLM's advice for a CPU.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODEL))
        model = ModelConfig(model=folder, served_model_name="simulated", skip_tokenizer_init=True)
        register()
        if plugin._not_visible:
            raise RuntimeError(plugin._not_visible)
        processes.take_over_clocks()
        gpu.take_over_cuda()
        gc.freeze()
        yield model


def main(out: Path, seed: int, names: list[str]) -> None:
    with simulator() as model:
        for name in names:
            scenario, runs = draw(name, seed), {}
            plans = {f"{name}_twin": scenario.healthy, name: scenario.faulty}
            for key, plan in (plans if scenario.faulty else {name: scenario.healthy}).items():
                runs[key] = run = asyncio.run(play(plan, model, random.Random(seed), out / f"{key}.wire"))
                twin = runs[f"{name}_twin"] if plan is scenario.faulty else None
                windows = scenario.windows(run) if twin else []
                (out / f"{key}.labels").write_text(json.dumps(labels(plan, run, twin, windows)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
