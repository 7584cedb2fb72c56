"""One look for each cause and phase. Hues are Okabe and Ito's, which stay apart for colour-blind readers.

No 23 hues do, so a hue stands for a family of causes and a pattern tells its members apart. All are of middle
lightness, so they serve on the light theme and on the dark one.
"""

from typing import Any, NamedTuple

from laggard.records.latency import PHASES
from laggard.records.verdicts import OWN, UNEXPLAINED

BLUE, VERMILION, GREEN, PINK, ORANGE, SKY = "#1F7FC2", "#D55E00", "#009E73", "#CC79A7", "#E6AB00", "#6CC0F0"
PALETTE = (BLUE, VERMILION, GREEN, PINK, ORANGE, SKY)
GREY = "#9AA0A6"
PHASE_COLOURS = dict(
    zip(PHASES, ("#6B6B6B", PINK, ORANGE, VERMILION, BLUE, "#B8B03A", SKY, "#A8437A", GREEN), strict=True)
)

_FAMILIES = {
    VERMILION: ("prefill_stall", "batch_size", "zombie_request"),  # Other requests' work.
    ORANGE: ("queueing", "kv_full", "preemption", "prefix_cache_miss"),  # Room in the engine.
    PINK: ("gc_pause", "host_stall", "cpu_throttling", "noisy_neighbour", "frontend_blocked"),  # The host.
    BLUE: ("rank_straggler", "gpu_throttling", "cpu_fallback"),  # The devices.
    SKY: ("cold_start", "jit_compile"),  # Warming up.
    GREEN: ("slow_client", "replica_imbalance", "retry_fallback", "proxy_buffering"),  # Outside the engine.
    GREY: (OWN, UNEXPLAINED),
}
_INK = "rgba(0,0,0,0.5)"
_STRIPES = f"repeating-linear-gradient({{}}deg,{_INK} 0 1px,transparent 1px 4px)"
_PATTERNS = {  # Plotly's name for each, and the same in CSS.
    "": "none",
    "/": _STRIPES.format(135),
    ".": f"radial-gradient({_INK} 1px,transparent 1.5px) 0 0/4px 4px",
    "x": f"{_STRIPES.format(135)},{_STRIPES.format(45)}",
    "-": _STRIPES.format(0),
}


class Look(NamedTuple):
    colour: str
    pattern: str


LOOKS = {
    name: Look(colour, pattern)
    for colour, names in _FAMILIES.items()
    for name, pattern in zip(names, _PATTERNS, strict=False)
}


def look(cause: str) -> Look:
    """A cause that only a newer collector knows looks unexplained."""
    return LOOKS.get(cause, LOOKS[UNEXPLAINED])


def marker(cause: str) -> dict[str, Any]:
    """For a Plotly bar."""
    colour, shape = look(cause)
    pattern = {"shape": shape, "bgcolor": colour, "fgcolor": _INK, "fgopacity": 1, "size": 6, "solidity": 0.25}
    return {"color": colour, "pattern": pattern, "line": {"width": 0}}


def background(cause: str) -> str:
    """For CSS."""
    colour, shape = look(cause)
    return f"{_PATTERNS[shape]},{colour}"


def swatch(cause: str) -> str:
    """For `st.html`."""
    return f'<span class="swatch" style="background:{background(cause)}"></span>'


def cause_label(cause: str) -> str:
    return "own work" if cause == OWN else cause
