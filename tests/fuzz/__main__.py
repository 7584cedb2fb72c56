"""Runs the targets under atheris, each in a process of its own: `python -m tests.fuzz [--seconds N] [TARGET...]`."""

import argparse
import contextlib
import io
import logging
import multiprocessing
import os
import random
import re
import sys
import warnings
from pathlib import Path

import atheris

from tests.fuzz.edits import edited

with (
    atheris.instrument_imports(include=["laggard"]),
    contextlib.redirect_stderr(io.StringIO()),
):  # It names each module.
    from tests.fuzz.targets import FINDINGS, TARGETS

WORK = Path("build/fuzz")  # The corpus stays, so that the next run goes further.
LIMITS = ("-timeout=20", "-rss_limit_mb=1500", "-max_len=32768")


def mutate(data, max_size, seed):
    rng = random.Random(seed)
    return edited(data, rng)[:max_size] if rng.random() < 0.6 else atheris.Mutate(data, max_size)


def fuzz(name, flags, log):
    corpus, target = WORK / name, TARGETS[name]

    def run(data):
        try:
            target(data)
        except Exception:
            (WORK / f"{name}-crash").write_bytes(data)  # libFuzzer's own exit handler does not run after a fork.
            raise

    corpus.mkdir(exist_ok=True)
    for number, seed in enumerate(target.seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log.fileno(), stream.fileno())
    logging.disable()
    warnings.simplefilter("error", RuntimeWarning)
    flags = [*flags, *LIMITS, f"-artifact_prefix={WORK / name}-", str(corpus)]
    atheris.Setup([name, *flags], run, custom_mutator=mutate)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"Of {', '.join(TARGETS)} (default: all)")
    parser.add_argument("--seconds", type=int, default=20, help="For each target (default: 20)")
    parser.add_argument("--seed", type=int, default=1)
    args, failed = parser.parse_args(), False
    if unknown := set(args.targets) - TARGETS.keys():
        parser.error(f"no such target: {', '.join(sorted(unknown))}")
    WORK.mkdir(parents=True, exist_ok=True)
    for name in args.targets or TARGETS:
        flags, path = [f"-max_total_time={args.seconds}", f"-seed={args.seed}"], WORK / f"{name}.log"
        with path.open("w") as log:
            # Forking spares each target the seconds that instrumenting takes.
            child = multiprocessing.get_context("fork").Process(target=fuzz, args=(name, flags, log))
            child.start()
            child.join()
        runs = re.findall(r"(?m)^#(\d+)", path.read_text(errors="replace"))
        outcome = f"FAILED: see {path}, and keep the input in {FINDINGS}" if child.exitcode else "ok"
        print(f"{name:14}{int(runs[-1]) if runs else 0:>10,} runs  {outcome}", flush=True)
        failed |= bool(child.exitcode)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
