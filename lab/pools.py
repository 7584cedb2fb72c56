"""Prefill and decode apart: two real vLLM engines joined by NIXL, each with an agent of its own, behind a router."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psutil

from lab.engine import START_WAIT_S, VLLM, Engine
from lab.process import free_port

PREFILL, DECODE = "prefill-0", "decode-0"
POLLER_NICENESS = 12


def _options(replica: str, role: str, core: int, flags: Sequence[str], **more_env: str) -> dict[str, Any]:
    connector = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
    env = {
        "UCX_TLS": "tcp,self",
        "UCX_NET_DEVICES": "lo",
        "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
        "VLLM_CPU_OMP_THREADS_BIND": str(core),
    }
    flags = [*flags, "--kv-transfer-config", json.dumps(connector)]
    return {"flags": flags, "env": env | more_env, "laggard_flags": ["--replica", replica]}


def _give_a_core(engine: Engine, core: int) -> None:
    """NIXL's connector moves every worker to the last core, and starts a thread there that polls without a pause."""
    pid = engine.process_ids()["worker0"]
    for thread in psutil.Process(pid).threads():
        os.sched_setaffinity(thread.id, {core})
        if thread.id != pid:
            os.setpriority(os.PRIO_PROCESS, thread.id, POLLER_NICENESS)


class Pools(Engine):
    """It is the decode engine, which has the collector, except that `api` is a router's."""

    title = "vLLM twice, with NIXL"
    renames_calls = True

    def __init__(self, folder: Path, flags: Sequence[str] = (), prefill_flags: Sequence[str] = (), **more: Any) -> None:
        cores, self._folder, self._others = sorted(os.sched_getaffinity(0)), folder, ExitStack()
        super().__init__(folder / DECODE, **more, **_options(DECODE, "kv_consumer", cores[-1], flags))
        self._spare_cores -= {cores[0]}
        options = _options(PREFILL, "kv_producer", cores[0], prefill_flags, LAGGARD_COLLECTOR=self.url)
        self.prefill = Engine(folder / PREFILL, small=more.get("small", False), **options)
        self._others.callback(self.prefill.stop)
        self.decode_api, self.routers = self.api, dict[str, subprocess.Popen[bytes]]()

    def __enter__(self) -> "Pools":
        super().__enter__()
        try:
            self.prefill.wait_until(self.prefill.is_healthy, START_WAIT_S)
            _give_a_core(self.prefill, min(os.sched_getaffinity(0)))
            _give_a_core(self, max(os.sched_getaffinity(0)))
            port, urls = str(free_port()), [self.prefill.api, self.decode_api]
            self.router_without_ids = self._route(port, sys.executable, "-m", "lab.router", port, *urls)
            port = str(free_port())
            self.vllm_router = self._route(
                port,
                *(str(VLLM.with_name("python")), "-m", "vllm_router.launch_router", "--vllm-pd-disaggregation"),
                *("--prefill", urls[0], "--decode", urls[1], "--host", "127.0.0.1", "--port", port),
                *("--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())),
            )
        except BaseException:
            self.stop()
            raise
        return self

    @contextmanager
    def under_load(self) -> Iterator[None]:
        """With no third core, the collector would be a noisy neighbour. The agents keep their batches meanwhile."""
        with ExitStack() as stack:
            if len(os.sched_getaffinity(0)) <= 2:
                (collector := self.part("collector")).suspend()
                stack.callback(collector.resume)
            yield

    def _route(self, port: str, *command: str) -> str:
        """Calls go to this router from now on."""
        with (self._folder / f"router-{port}.log").open("w") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, cwd=Path(__file__).parents[1])
        self._others.callback(process.wait, 60)
        self._others.callback(process.terminate)
        self.api = f"http://127.0.0.1:{port}"
        self.routers[self.api] = process
        self.wait_until(lambda: self.is_healthy() or process.poll() is not None)
        if process.poll() is not None:
            raise RuntimeError(f"the router exited with {process.returncode}: see {log.name}")
        return self.api

    def stop(self) -> int:
        try:
            self._others.close()
        finally:
            status = super().stop()
        return status
