"""Real SGLang on the CPU, started by `laggard run` from the venv that `make test-sglang` builds."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from lab.engine import CHAT_TEMPLATE, SHAPE, Engine
from lab.isolated import is_isolated
from lab.process import free_port

VENV = Path(__file__).parents[1] / ".venv-sglang"
AS_MODULE, AS_COMMAND = ("python", "-m", "sglang.launch_server"), ("sglang", "serve")
VOCABULARY = 8192


class Sglang(Engine):
    """Its model is made up on the spot, so nothing is downloaded."""

    title, id_key = "SGLang", "rid"

    def __init__(
        self,
        folder: Path,
        *,
        ranks: int = 1,
        program: Sequence[str] = AS_MODULE,
        flags: Sequence[str] = (),
        laggard_flags: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        dashboard: bool = False,
        cgroup: Path | None = None,
        proxy: bool = False,
        scraped: bool = False,
        small: bool = True,
    ) -> None:
        if not is_isolated():
            raise RuntimeError("SGLang listens on every interface; run this under `python -m lab.isolated`")
        port, self.model, self.ranks = free_port(), "made-up", ranks
        self.api = f"http://127.0.0.1:{port}"
        command = [str(VENV / "bin" / program[0]), *program[1:], "--host", "127.0.0.1", "--port", str(port)]
        command += ["--model-path", str(_made_up_model(folder / "model")), "--served-model-name", self.model]
        command += ["--load-format", "dummy", "--dtype", "float32", "--tp-size", str(ranks)]
        command += ["--device", "cpu", "--attention-backend", "torch_native", "--sleep-on-idle"]
        command += ["--max-total-tokens", "16384", "--log-level-http", "warning", *flags]
        self._cores = sorted(os.sched_getaffinity(0))[-ranks:]
        environment = {**on_the_cpu(), "SGLANG_CPU_OMP_THREADS_BIND": "|".join(map(str, self._cores)), **(env or {})}
        laggard_flags = [*laggard_flags, *["--upstream", self.api] * proxy]
        laggard_flags += ["--scrape", f"{self.api}/metrics"] * scraped
        self._start(folder, command, self._cores, environment, laggard_flags, dashboard, cgroup, gpus=False)

    def __enter__(self) -> "Sglang":
        super().__enter__()
        for rank, core in enumerate(self._cores):  # SGLang binds its threads only with its own CPU kernels.
            for thread in psutil.Process(self.process_ids()[f"worker{rank}"]).threads():
                os.sched_setaffinity(thread.id, {core})
        return self


def on_the_cpu() -> dict[str, str]:
    """The environment that it needs there."""
    [models] = VENV.glob("lib/*/site-packages/sglang/srt/models")
    return {
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_HOST_IP": "127.0.0.1",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
        # Or it would import each of its 300 models.
        "SGLANG_DISABLED_MODEL_ARCHS": ",".join(it.stem for it in models.glob("*.py") if it.stem != "llama"),
    }


def _made_up_model(folder: Path) -> Path:
    """A Llama of the lab's shape. Its tokens are the ASCII characters, and then numbered words."""
    pieces = ["<end>", "Ġ", "Ċ", *map(chr, range(33, 127))]
    pieces += [f"Ġw{number}" for number in range(len(pieces), VOCABULARY)]
    by_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    llama = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": VOCABULARY}
    files = {
        "config": llama | SHAPE | {"intermediate_size": 1536, "max_position_embeddings": 4096, "eos_token_id": 0},
        "tokenizer_config": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": pieces[0],
            "chat_template": CHAT_TEMPLATE,
        },
        "tokenizer": {
            "added_tokens": [],
            "pre_tokenizer": by_bytes,
            "decoder": by_bytes,
            "model": {"type": "BPE", "vocab": {piece: n for n, piece in enumerate(pieces)}, "merges": []},
        },
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder.absolute()
