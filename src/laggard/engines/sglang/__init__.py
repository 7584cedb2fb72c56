"""The SGLang plugin. SGLang calls `register` in each of its processes, before their objects exist."""

import os
import sys

from laggard.records.wire import SOCKET_ENV


def register() -> None:
    """Does nothing, and imports nothing more, unless recording is switched on."""
    if os.environ.get(SOCKET_ENV):
        from multiprocessing import parent_process

        from laggard.engines.sglang import frontend, scheduler
        from laggard.engines.sglang.plugin import plugin

        # These modules are large. A child process has by now imported the one that it runs.
        parts = {"requests": frontend, "steps": scheduler}
        is_child = parent_process() is not None
        plugin.install({name: it.install for name, it in parts.items() if not is_child or it.MODULE in sys.modules})
