"""Has an engine's venv play some cases on a `Bench`."""

import os
import pickle
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from lab import isolated, sglang
from lab.engine import _QUIET, VLLM
from lab.process import clean_environment
from lab.sim.bench import BareStep, Case

ROOT = Path(__file__).parents[2]


def play(engine: str, cases: Sequence[Case]) -> list[list[BareStep]]:
    environment = _QUIET | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "src")]), "HF_HUB_OFFLINE": "1"}
    if engine == "vllm":
        python, environment = [VLLM.with_name("python")], environment | {"VLLM_PLUGINS": ""}
    else:
        python, environment = [*isolated.PREFIX, sglang.VENV / "bin/python"], environment | sglang.on_the_cpu()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "cases").write_bytes(pickle.dumps(cases))
        command = [*python, "-m", f"lab.sim.bare_{engine}", folder]
        done = subprocess.run(command, env=clean_environment(**environment), capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr[-4000:])
        return [pickle.loads(Path(folder, str(number)).read_bytes()) for number in range(len(cases))]
