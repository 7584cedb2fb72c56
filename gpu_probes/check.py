"""Checks Laggard's GPU measurements on a machine that has a GPU. Exits 0 (passed), 1 (failed) or 2 (cannot run)."""

import argparse
import gc
import math
import os
import sys
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1] / "src"))  # So that Laggard need not be installed.

import cuda_checks
import engine_checks
from results import Result, guarded


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError("give a number above 0")
    return float(text)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--save", type=Path, metavar="DIR", help="keep the recording, the results and the raw readings here")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu runs only the engine, without graphs or NVML")
    add("--rounds", type=int, default=40, help="of turns with and without recording")
    add("--turn-seconds", type=positive, default=1.6, help="long enough to meet the readings made once a second")
    add("--max-token-us", type=positive, default=200.0, help="the most that recording may add to a token's time")
    add("--seconds", type=positive, default=5.0, help="how long to measure the probes' cost")
    add("--timeout", type=positive, default=30.0, help="seconds to wait for NVML or nvidia-smi")
    add("--max-cpu-percent", type=positive, default=5.0, help="of one core, for the probes of all GPUs")
    add("--min-hz", type=positive, default=8.0, help="the least rate at which each GPU must be read")
    args = parser.parse_args()
    if args.rounds < engine_checks.MIN_ROUNDS:
        parser.error(f"--rounds must be at least {engine_checks.MIN_ROUNDS}, or the noise cannot be known")
    return args


def load_torch(device: str):
    """torch, or None and why not."""
    try:
        import torch
    except (ImportError, OSError) as error:
        return None, f"cannot import torch ({error}); run this with the engine's Python"
    if device == "cuda" and not torch.cuda.is_available():
        return None, "this torch sees no CUDA device; run this with the engine's Python"
    return torch, ""


def check_nvml(args: argparse.Namespace):
    import fixtures
    import nvml_checks

    yield guarded("NVML against nvidia-smi", nvml_checks.against_smi, args.timeout, args.save)
    yield guarded(
        "Cost of the probes", nvml_checks.probe_cost, args.seconds, args.max_cpu_percent, args.min_hz, args.timeout
    )
    if args.save:
        yield guarded("Raw NVML readings", fixtures.save_nvml, args.save, args.timeout)


def run(args: argparse.Namespace):
    on_gpu = args.device == "cuda"
    if on_gpu:
        yield from check_nvml(args)
    elif hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # The neighbour inherits it, and so competes.
    torch, why_not = load_torch(args.device)
    on_device = cuda_checks.CHECKS if on_gpu else {}
    if not torch:
        names = (*engine_checks.FAULTS, *on_device, engine_checks.TOKEN_TIME)
        yield from (Result(name, None if on_gpu else False, why_not) for name in names)
        return
    torch.set_num_threads(1)
    gc.freeze()  # As vLLM does. A collection that walks torch's objects takes 0.2 s.
    yield from engine_checks.faults(torch, args.device, args.turn_seconds, args.save)
    yield from (guarded(name, check, torch) for name, check in on_device.items())
    turns = args.rounds, args.turn_seconds, args.max_token_us
    yield guarded(engine_checks.TOKEN_TIME, engine_checks.token_time, torch, args.device, *turns)


def find_gpus(timeout_s: float) -> tuple[list, list[str]]:
    try:
        from laggard.agent.gpu_probes import survey
    except ModuleNotFoundError as error:
        return [], [f"Cannot import {error.name}: run `pip install nvidia-ml-py`, and this from Laggard's repository."]
    return survey(timeout_s)


def main() -> int:
    args = parse()
    samples, not_visible = find_gpus(args.timeout) if args.device == "cuda" else ([], [])
    if args.device == "cuda" and not samples:
        print(not_visible[0], file=sys.stderr)
        return 2
    if args.save:
        try:
            args.save.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            print(f"Cannot make {args.save} ({error.strerror}): give --save a writable folder.", file=sys.stderr)
            return 2
    for sample in samples:
        print(f"GPU {sample.index}: {sample.name}, {sample.uuid}")
    for line in not_visible:
        print(line)
    results = []
    for result in run(args):
        print(result, flush=True)
        results.append(result)
    if args.save and os.access(args.save, os.W_OK):
        args.save.joinpath("results.txt").write_text("".join(f"{result}\n" for result in results))
    verdicts = [result.passed for result in results]
    print(f"{verdicts.count(True)} passed, {verdicts.count(False)} failed, {verdicts.count(None)} skipped")
    return 1 if False in verdicts else 0


if __name__ == "__main__":
    sys.exit(main())
