"""Plays the plans that are pickled in a folder, in the engine's venv: `python -m lab.sim.play_plans FOLDER SEED`."""

import asyncio
import pickle
import random
import sys
from pathlib import Path

from lab.sim.play import play, simulator

if __name__ == "__main__":
    folder, results = Path(sys.argv[1]), {}
    with simulator() as model:
        for name, plan in pickle.loads((folder / "plans").read_bytes()).items():
            run = asyncio.run(play(plan, model, random.Random(f"{sys.argv[2]} {name}"), folder / f"{name}.wire"))
            results[name] = [(result.call.at, result.chunks) for result in run.results.values()]
    (folder / "results").write_bytes(pickle.dumps(results))
