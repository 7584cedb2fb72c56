"""Checks and installs each part's hooks. A part that this vLLM does not fit is left out; the others still work."""

import os
from functools import cache

from laggard.engines.vllm import frontend, scheduler, worker
from laggard.engines.vllm.hooks import NotUnderstood, state
from laggard.records.wire import FAMILY_ENV
from laggard.sdk.lineage import lineage

PARTS = {"requests": frontend.install, "steps": scheduler.install, "ranks": worker.install}


@cache
def install() -> None:
    # vLLM loads plugins before it starts its other processes, so they all inherit this.
    os.environ.setdefault(FAMILY_ENV, lineage()[0])
    reasons = {}
    for part, install_part in PARTS.items():
        try:
            install_part()
        except Exception as error:
            reasons[part] = str(error) if isinstance(error, NotUnderstood) else type(error).__name__
    if reasons:
        state.cannot_see(", ".join(reasons), "; ".join(reasons.values())[:140])
