"""Checks Laggard's GPU measurements on a machine that has a GPU. Exits 0 (passed), 1 (failed) or 2 (cannot run)."""

import argparse
import math
import os
import sys
from pathlib import Path

try:
    import cuda_checks
    import fixtures
    import nvml_checks
    from results import Result, guarded

    from laggard.agent.gpu_probes import survey
except ModuleNotFoundError as error:
    print(f"Cannot import {error.name}: run `pip install nvidia-ml-py` and set PYTHONPATH=src.", file=sys.stderr)
    sys.exit(2)


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError("give a number above 0")
    return float(text)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--save", type=Path, metavar="DIR", help="keep the raw NVML readings and nvidia-smi's output here")
    add("--seconds", type=positive, default=5.0, help="how long to measure the probes' cost")
    add("--timeout", type=positive, default=30.0, help="seconds to wait for NVML or nvidia-smi")
    add("--max-cpu-percent", type=positive, default=5.0, help="of one core, for the probes of all GPUs")
    add("--min-hz", type=positive, default=8.0, help="the least rate at which each GPU must be read")
    return parser.parse_args()


def load_torch():
    """torch, or None and why not."""
    try:
        import torch
    except (ImportError, OSError) as error:
        return None, f"cannot import torch ({error}); run this with the engine's Python"
    if not torch.cuda.is_available():
        return None, "this torch sees no CUDA device; run this with the engine's Python"
    return torch, ""


def run(args: argparse.Namespace):
    yield guarded("NVML against nvidia-smi", nvml_checks.against_smi, args.timeout, args.save)
    yield guarded(
        "Cost of the probes", nvml_checks.probe_cost, args.seconds, args.max_cpu_percent, args.min_hz, args.timeout
    )
    if args.save:
        yield guarded("Raw NVML readings", fixtures.save_nvml, args.save, args.timeout)
    torch, why_not = load_torch()
    for name, check in cuda_checks.CHECKS.items():
        yield guarded(name, check, torch) if torch else Result(name, None, why_not)


def main() -> int:
    args = parse()
    samples, not_visible = survey(args.timeout)
    if not samples:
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
