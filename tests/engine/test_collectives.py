"""vLLM has its shared-memory collectives only on CPUs with AVX-512, so here an op of the same schema stands in."""

import subprocess
from pathlib import Path

import pytest

from lab.engine import VLLM
from lab.process import clean_environment

SCRIPT = """
import torch
from laggard.engines.common.collectives import CollectiveTimer
from laggard.engines.vllm.worker import BLOCKING_OPS

ops = torch.library.Library("_C", "DEF")
ops.define("shm_allreduce(int handle, Tensor! data) -> ()")
ops.impl("shm_allreduce", lambda handle, data: (data.mul_(2), None)[1], "CPU")

def model(x):
    for _ in range(3):
        x = x + 1
        torch.ops._C.shm_allreduce(0, x)
    return x

times = []
timer = CollectiveTimer(times.append, BLOCKING_OPS)
compiled = torch.compile(model, fullgraph=True)
with torch.inference_mode():
    timer.switch(True)
    compiled(torch.zeros(4))
    for on in (True, False, True):
        timer.switch(on)
        for run in (model, compiled):
            times.clear()
            print(int(run(torch.zeros(4))[0]), len(times))
"""


@pytest.mark.engine
@pytest.mark.timeout(600)
def test_each_shared_memory_collective_is_timed_eager_and_compiled():
    environment = clean_environment(PYTHONPATH=str(Path(__file__).parents[2] / "src"))
    done = subprocess.run([VLLM.with_name("python"), "-c", SCRIPT], env=environment, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["14 3"] * 2 + ["14 0"] * 2 + ["14 3"] * 2, done.stderr
