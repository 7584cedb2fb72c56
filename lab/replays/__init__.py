"""Records under one setting, has `whatif` predict another, and then runs that with the same arrivals.

`trials` has the changes, `simulated` and `real` run them, and `scoring` holds the predictions against the runs.
"""

from collections.abc import Collection
from pathlib import Path

from lab.replays import real, scoring, simulated
from lab.replays.trials import SUITES


def check(out: Path, seed: int, only: Collection[str]) -> bool:
    """A run that is already in `out` is kept, so that one can go on after a break, or score again."""
    if unknown := set(only) - SUITES.keys():
        raise SystemExit(f"No suite is named {', '.join(sorted(unknown))}. There are: {', '.join(SUITES)}.")
    chosen = {name: suite for name, suite in SUITES.items() if name in only or not only}
    for name, suite in chosen.items():
        (out / name).mkdir(parents=True, exist_ok=True)
        (simulated if suite.is_simulated else real).record(suite, seed, out / name)
    return scoring.judge({out / name: suite for name, suite in chosen.items()})
