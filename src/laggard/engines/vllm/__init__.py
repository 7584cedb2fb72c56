"""The vLLM plugin. vLLM calls `register` in each of its processes, before their objects exist."""

import os

from laggard.records.wire import SOCKET_ENV


def register() -> None:
    """Does nothing, and imports nothing more, unless recording is switched on."""
    if os.environ.get(SOCKET_ENV):
        from laggard.engines.vllm import frontend, scheduler, worker
        from laggard.engines.vllm.plugin import plugin

        plugin.install({"requests": frontend.install, "steps": scheduler.install, "ranks": worker.install})
