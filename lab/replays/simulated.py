"""The trials on each engine's real scheduler, over a simulated GPU that the seed draws."""

import pickle
import tempfile
from dataclasses import replace
from pathlib import Path

from lab.replays.trials import Flags, Suite, note_truth, truth
from lab.sim import bare, recording
from lab.sim.bench import BareStep, Case
from lab.sim.plan import BLOCK_TOKENS, EPOCH_NS, Call, Plan, monotonic_ns
from lab.sim.traffic import Draw
from laggard.records.batches import Work, compress
from laggard.records.latency import note_chunks
from laggard.records.rows import Process, RankStep, Records, Request, Step


def record(suite: Suite, seed: int, folder: Path) -> None:
    draw = Draw(f"{seed} {suite.engine}")
    machine, calls = draw.plan(held=0), suite.traffic.draw(seed, draw.step_s)
    # The GPU is the same, whatever share of its memory the cache is given.
    per_token_s = draw.step_s * draw.uniform(0.2, 0.5) / 32_000
    runs = {name: run for name, run in suite.runs().items() if not truth(folder, name)}
    plans = {}
    for name, (flags, load) in runs.items():
        tokens = flags.get("max-total-tokens") or flags["num-gpu-blocks-override"] * BLOCK_TOKENS
        own = [Call(str(n), at / load, *sizes, tenant=tenant) for n, (at, *sizes, tenant) in enumerate(calls)]
        hardware = replace(machine.hardware, cache_s=per_token_s * tokens)
        plans[name] = replace(machine, hardware=hardware, calls=own, cache_tokens=tokens)
    if plans:
        play = _on_vllm if suite.engine == "vllm" else _on_sglang
        play(
            {name: (plan, runs[name][0]) for name, plan in plans.items()},
            {it.recorded for it in suite.trials},
            seed,
            folder,
        )


def _on_vllm(runs: dict[str, tuple[Plan, Flags]], recorded: set[str], seed: int, folder: Path) -> None:
    """With its front end, its workers, Laggard's hooks and the agent's join."""
    plans = {
        name: replace(
            plan,
            slots=flags["max-num-seqs"],
            token_budget=flags["max-num-batched-tokens"],
            prefill_threshold=flags.get("long-prefill-token-threshold", 0),
        )
        for name, (plan, flags) in runs.items()
    }
    with tempfile.TemporaryDirectory() as played:
        Path(played, "plans").write_bytes(pickle.dumps(plans))
        recording.in_engines_venv("lab.sim.play_plans", played, str(seed))
        for name, calls in pickle.loads(Path(played, "results").read_bytes()).items():
            if name in recorded:
                recording.write(recording.joined(Path(played, f"{name}.wire")), folder / name)
            note_truth(folder, name, calls)


def _on_sglang(runs: dict[str, tuple[Plan, Flags]], recorded: set[str], seed: int, folder: Path) -> None:
    """Its scheduler alone, so the rows are made here."""
    cases = [
        Case({f"--{flag}": str(value).lower() for flag, value in flags.items()}, plan.calls, 0, plan, seed + number)
        for number, (plan, flags) in enumerate(runs.values())
    ]
    for name, case, steps in zip(runs, cases, bare.play("sglang", cases), strict=True):
        tokens = {call.id: [] for call in case.calls}
        for step in steps:
            for member in step.emitted:
                tokens[member].append(step.taken_in)
        if name in recorded:
            recording.write(_rows(case, steps, tokens), folder / name)
        note_truth(folder, name, ((call.at, tokens[call.id]) for call in case.calls))


def _rows(case: Case, steps: list[BareStep], tokens: dict[str, list[float]]) -> Records:
    def ns(seconds: float) -> int:
        return EPOCH_NS + monotonic_ns(seconds)

    settings = {**case.flags, "--cuda-graph-max-bs-decode": str(case.plan.largest_graph)}
    rows, began = Records(processes=[Process(ns(0), "engine", engine="sglang", settings=settings)]), {}
    batches = []
    for number, step in enumerate(steps):
        batches.append((Step(number, ns(step.start), ns(step.taken_in)), {it.id: Work(*it[1:]) for it in step.members}))
        rows.ranks.append(RankStep(number, 0, ns(step.start), ns(step.launched), step_ns=round(step.on_device * 1e9)))
        began |= {member.id: step.start for member in step.members if member.id not in began}
    rows.steps = list(compress(batches))
    for call in case.calls:
        times = list(map(ns, tokens[call.id]))
        marks = {"submitted_ns": ns(call.at), "first_scheduled_ns": ns(began[call.id]), "first_token_ns": times[0]}
        sizes = {"prompt_tokens": call.prompt, "output_tokens": call.output, "max_tokens": call.output}
        rows.requests.append(Request(call.id, ns(call.at), times[-1], last_token_ns=times[-1], **marks, **sizes))
        note_chunks(rows.requests[-1], times)
    return rows
