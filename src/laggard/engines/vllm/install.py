"""Checks and installs each part's hooks. A part that this vLLM does not fit is left out; the others still work."""

from functools import cache

from laggard.engines.vllm import frontend, scheduler, worker
from laggard.engines.vllm.hooks import NotUnderstood, state

PARTS = {"requests": frontend.install, "steps": scheduler.install, "ranks": worker.install}


@cache
def install() -> None:
    reasons = {}
    for part, install_part in PARTS.items():
        try:
            install_part()
        except Exception as error:
            reasons[part] = str(error) if isinstance(error, NotUnderstood) else type(error).__name__
    if reasons:
        state.cannot_see(", ".join(reasons), "; ".join(reasons.values())[:140])
