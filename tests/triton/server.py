"""The real Triton server, with models that sleep, and the traffic that makes them queue."""

import json
import os
import random
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from lab.process import eventually, free_port

VENV = Path(os.environ.get("TRITON_VENV", Path(__file__).parents[2] / ".venv-triton"))
WORK_MS, MEMBER_MS, DELAY_MS, BURST = 40, 6, 150, 8
_TENSORS = """
max_batch_size: 8
input [{name: "in", data_type: TYPE_FP32, dims: [1]}]
output [{name: "out", data_type: TYPE_FP32, dims: [1]}]
"""
_SLEEPER = """
import sys, time
sys.path.insert(0, {packages!r})  # For its NumPy. The backend may have found another Python's.
import triton_python_backend_utils as triton

class TritonPythonModel:
    def execute(self, requests):
        time.sleep(({ms} + {member_ms} * (len(requests) - 1)) / 1000)
        inputs = (triton.get_input_tensor_by_name(request, "in").as_numpy() for request in requests)
        return [triton.InferenceResponse([triton.Tensor("out", each)]) for each in inputs]
"""
MODELS = {  # By name: the milliseconds that a batch of one takes, and the rest of its config.pbtxt.
    "plain": (WORK_MS, ""),
    "instances": (WORK_MS, "instance_group [{count: 4, kind: KIND_CPU}]"),
    "batched": (WORK_MS, "dynamic_batching {}"),
    "delayed": (WORK_MS, f"dynamic_batching {{max_queue_delay_microseconds: {DELAY_MS * 1000}}}"),
    "resize": (1, ""),
    "detect": (WORK_MS, ""),
    "label": (1, ""),
}
ENSEMBLE, STEPS = "pipeline", {"resize": ("in", "small"), "detect": ("small", "found"), "label": ("found", "out")}
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _write_models(folder, packages):
    for name, (ms, more) in MODELS.items():
        (folder / name / "1").mkdir(parents=True)
        (folder / name / "1/model.py").write_text(_SLEEPER.format(ms=ms, member_ms=MEMBER_MS, packages=str(packages)))
        (folder / name / "config.pbtxt").write_text(f'backend: "python"{_TENSORS}{more}')
    steps = ", ".join(
        f'{{model_name: "{name}", model_version: 1, '
        f'input_map {{key: "in", value: "{takes}"}}, output_map {{key: "out", value: "{gives}"}}}}'
        for name, (takes, gives) in STEPS.items()
    )
    (folder / ENSEMBLE / "1").mkdir(parents=True)
    config = f'platform: "ensemble"{_TENSORS}ensemble_scheduling {{step [{steps}]}}'
    (folder / ENSEMBLE / "config.pbtxt").write_text(config)


@contextmanager
def triton(folder, traces_url, metrics_port=None):
    """Yields its URL. The flags for tracing are the manual's."""
    [packages] = VENV.glob("lib/python*/site-packages")
    server, port = packages / "pytriton/tritonserver", free_port()
    python = [VENV / "bin/python", "-c", "import sys; print(sys.base_prefix)"]
    home = subprocess.run(python, capture_output=True, text=True, check=True).stdout.strip()
    _write_models(folder / "models", packages)
    command = [server / "bin/tritonserver", f"--model-repository={folder / 'models'}", "--allow-grpc=false"]
    command += [f"--backend-directory={server / 'backends'}", "--http-address=127.0.0.1", f"--http-port={port}"]
    command += ["--metrics-address=127.0.0.1", f"--metrics-port={metrics_port or free_port()}"]
    command += ["--allow-gpu-metrics=false", "--disable-auto-complete-config"]
    for config in ("mode=opentelemetry", "level=TIMESTAMPS", "rate=1", f"opentelemetry,url={traces_url}"):
        command += ["--trace-config", config]
    command += ["--trace-config", "opentelemetry,resource=host.name=triton-0"]
    libraries = f"{packages / 'nvidia_pytriton.libs'}:{home}/lib"
    env = {"LD_LIBRARY_PATH": libraries, "OMP_NUM_THREADS": "1"}

    def is_ready():
        assert process.poll() is None, (folder / "triton.log").read_text()[-3000:]
        with suppress(OSError), _OPENER.open(f"http://127.0.0.1:{port}/v2/health/ready"):
            return True

    with (
        (folder / "triton.log").open("w") as log,
        subprocess.Popen(command, env=env, stdout=log, stderr=log) as process,
    ):
        try:
            eventually(is_ready, 120)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def arrivals_s(model):
    """Requests one at a time, and among them bursts. Only `delayed` has none, so its batches never fill."""
    steady = [0.25 * n + random.Random(n).uniform(0, 0.05) for n in range(24)]
    return steady if model == "delayed" else sorted(steady + [at for at in (1.1, 2.6, 4.1, 5.6) for _ in range(BURST)])


def play(url, model):
    """Each request's milliseconds at its client, by its id."""

    def call(number, at_s):
        tensor = {"name": "in", "shape": [1, 1], "datatype": "FP32", "data": [1.0]}
        body = json.dumps({"id": (name := f"{model}-{number}"), "inputs": [tensor]}).encode()
        time.sleep(max(0, began_s + at_s - time.monotonic()))
        sent_s = time.monotonic()
        with _OPENER.open(f"{url}/v2/models/{model}/infer", body) as answer:
            assert json.load(answer)["outputs"][0]["data"] == [1.0]
        return name, (time.monotonic() - sent_s) * 1000

    times_s, began_s = arrivals_s(model), time.monotonic() + 0.2
    with ThreadPoolExecutor(len(times_s)) as clients:
        return dict(clients.map(call, range(len(times_s)), times_s))
