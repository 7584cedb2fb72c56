"""Real vLLM on the CPU, started by `laggard run` from the venv that `make test-engine` builds."""

import contextlib
import json
import os
import random
import struct
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path

from lab.process import Laggard, free_port
from tests.nvml.standin import StandIn

VLLM = Path(os.environ.get("LAB_ENGINE_VENV", Path(__file__).parents[1] / ".venv-engine"), "bin", "vllm")
MODELS = {1: "HuggingFaceTB/SmolLM2-135M-Instruct", 2: "distilbert/distilgpt2"}  # SmolLM2's 9 heads do not divide.
CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
START_WAIT_S = 600
COOL = {"temperature_c": 62, "sm_clock_mhz": 1410, "throttle_mask": 0}

# SmolLM2 cut down, with random weights, so that a step takes about as long on a core as it would on a GPU.
SHAPE = {"num_hidden_layers": 4, "hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2}
BLOCK_TOKENS = 32
ADAPTER_RANK = 8

_QUIET = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Or vLLM and gloo find their address by opening a socket to a public one.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


class Engine(Laggard):
    title = "vLLM"
    renames_calls = False  # A router may give each an id of its own.

    def __init__(
        self,
        folder: Path,
        *,
        ranks: int = 1,
        stages: int = 1,
        groups: int = 1,  # Data-parallel engines.
        adapters: Sequence[str] = (),  # Made up, for the small model.
        whole_vocabulary: bool = False,  # The small model needs it for grammars and text.
        compiled: bool = False,
        async_scheduling: bool = False,
        small: bool = False,
        flags: Sequence[str] = (),
        laggard_flags: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        dashboard: bool = False,
        cgroup: Path | None = None,
        gpus: bool = False,
        proxy: bool = False,
        every_way_in: bool = False,
    ) -> None:
        port, self.model, self.ranks = free_port(), MODELS[1 if small else ranks], ranks
        self.api = f"http://127.0.0.1:{port}"
        command = [str(VLLM), "serve", self.model, "--host", "127.0.0.1", "--port", str(port)]
        command += ["--tensor-parallel-size", str(ranks), "--block-size", str(BLOCK_TOKENS)]
        command += ["--pipeline-parallel-size", str(stages)] * (stages > 1)
        command += ["--data-parallel-size", str(groups), "--api-server-count", "1"] * (groups > 1)
        command += ["--dtype", "bfloat16" if adapters else "float32"]  # vLLM's adapters have 16 bits.
        command += ["--disable-uvicorn-access-log", "--chat-template", CHAT_TEMPLATE]
        command += ["--max-model-len", "4096" if small else "1024"]
        if small:
            shape = SHAPE if whole_vocabulary else SHAPE | {"vocab_size": 8192}
            command += ["--load-format", "dummy", "--hf-overrides", json.dumps(shape)]
        if adapters:
            command += ["--enable-lora", "--max-lora-rank", str(ADAPTER_RANK), "--lora-modules"]
            command += [f"{name}={_made_up_adapter(folder / 'adapters' / name)}" for name in adapters]
        command += [*["--enforce-eager"] * (not compiled), *flags]
        if every_way_in:
            grpc_port = str(free_port())
            command += ["--otlp-traces-endpoint", f"http://127.0.0.1:{grpc_port}"]
            laggard_flags = [*laggard_flags, "--grpc-port", grpc_port, "--scrape", f"{self.api}/metrics"]
        if proxy or every_way_in:
            laggard_flags = [*laggard_flags, "--upstream", self.api]
        cores = sorted(os.sched_getaffinity(0))[-ranks * stages * groups :]
        environment = {
            "VLLM_CPU_KVCACHE_SPACE": "1",
            "VLLM_CPU_OMP_THREADS_BIND": "|".join(map(str, cores)),
            "LAB_ASYNC": "1" * async_scheduling,
            **(env or {}),
        }
        self._start(folder, command, cores, environment, laggard_flags, dashboard, cgroup, gpus)

    def _start(
        self,
        folder: Path,
        command: Sequence[str],
        cores: Sequence[int],
        env: Mapping[str, str],
        laggard_flags: Sequence[str],
        dashboard: bool,
        cgroup: Path | None,
        gpus: bool,
    ) -> None:
        self.faults = folder / "faults"
        self.faults.mkdir(parents=True, exist_ok=True)
        self.cgroup, self.gpus = cgroup, StandIn(folder / "nvml", gpus=self.ranks) if gpus else None
        if cgroup:  # The engine alone goes in it, and not Laggard.
            command = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(cgroup / "cgroup.procs"), *command]
        self._spare_cores = os.sched_getaffinity(0).difference(cores)
        environment = _QUIET | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(_plugin_folder(folder)), os.environ.get("PYTHONPATH")])),
            "LAB_FAULTS": str(self.faults),
            **(self.gpus.env if self.gpus else {}),
            **env,
        }
        super().__init__(folder, "run", *laggard_flags, engine=command, env=environment, dashboard=dashboard)

    def __enter__(self) -> "Engine":
        try:
            self.wait_until(self.is_healthy, START_WAIT_S)
        except BaseException:
            self.stop()
            raise
        for rank in range(self.ranks) if self.gpus else ():
            self.gpus.set(rank, name="Simulated GPU", pids=[self.process_ids()[f"worker{rank}"]], **COOL)
        return self

    def process_ids(self) -> dict[str, int]:
        """As the lab's own plugin says, so that nothing a label rests on comes from Laggard."""
        return {file.stem: int(file.read_text()) for file in self.faults.glob("*.pid")}

    def keep_collector_off_workers(self) -> None:
        """If a core is left. A worker that spins gives way to anything, so nice does not spare it."""
        if self._spare_cores:
            for thread in self.part("collector").threads():
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setaffinity(thread.id, self._spare_cores)

    def under_load(self) -> contextlib.AbstractContextManager[None]:
        """Around each scenario."""
        return contextlib.nullcontext()

    def is_healthy(self) -> bool:
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{self.api}/health", timeout=5):
                return True
        except OSError:
            return False


def _made_up_adapter(folder: Path) -> Path:
    """A safetensors file is its header's length, the header, and the numbers."""
    width, rng = SHAPE["hidden_size"], random.Random(folder.name)
    count, header, data = ADAPTER_RANK * width, {}, b""
    for layer in range(SHAPE["num_hidden_layers"]):
        for half, shape in (("A", [ADAPTER_RANK, width]), ("B", [width, ADAPTER_RANK])):
            name = f"base_model.model.model.layers.{layer}.self_attn.o_proj.lora_{half}.weight"
            header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [len(data), len(data) + 4 * count]}
            data += struct.pack(f"<{count}f", *(rng.gauss(0, 0.01) for _ in range(count)))
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    config = {"peft_type": "LORA", "r": ADAPTER_RANK, "lora_alpha": ADAPTER_RANK, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder.absolute()


def _plugin_folder(folder: Path) -> Path:
    """Makes `plugin/` either engine's plugin without installing it."""
    info = folder / "plugin" / "lab_plugin-0.dist-info"
    info.mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: lab-plugin\nVersion: 0\n")
    groups = {"vllm.general_plugins": "register", "sglang.srt.plugins": "register_in_sglang"}
    (info / "entry_points.txt").write_text(
        "".join(f"[{group}]\nlab = lab_plugin:{it}\n" for group, it in groups.items())
    )
    if not (link := info.parent / "lab_plugin").exists():
        link.symlink_to(Path(__file__).with_name("plugin"))
    return info.parent
