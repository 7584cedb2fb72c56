"""One look for each cause: its family's hue, and a pattern that tells the members apart."""

from typing import Any

from laggard.diagnosis.causes import LOOKS
from laggard.records.colours import BLUE, GREEN, GREY, ORANGE, PHASE_COLOURS, PINK, SKY, VERMILION, Look
from laggard.records.verdicts import OWN, OWN_WORK, UNEXPLAINED

__all__ = ["BLUE", "GREEN", "GREY", "ORANGE", "PHASE_COLOURS", "VERMILION"]  # The pages take all colours from here.

PALETTE = (BLUE, VERMILION, GREEN, PINK, ORANGE, SKY)
_INK = "rgba(0,0,0,0.5)"
_STRIPES = f"repeating-linear-gradient({{}}deg,{_INK} 0 1px,transparent 1px 4px)"
_PATTERNS = {  # Plotly's name for each, and the same in CSS.
    "": "none",
    "/": _STRIPES.format(135),
    ".": f"radial-gradient({_INK} 1px,transparent 1.5px) 0 0/4px 4px",
    "x": f"{_STRIPES.format(135)},{_STRIPES.format(45)}",
    "-": _STRIPES.format(0),
    "|": _STRIPES.format(90),
}


def look(cause: str) -> Look:
    """A cause that only a newer collector knows looks unexplained."""
    return LOOKS.get(cause, LOOKS[UNEXPLAINED])


def _drawn(cause: str) -> tuple[str, str]:
    colour, pattern = look(cause)
    return colour, list(_PATTERNS)[pattern]


def marker(cause: str) -> dict[str, Any]:
    """For a Plotly bar."""
    colour, shape = _drawn(cause)
    pattern = {"shape": shape, "bgcolor": colour, "fgcolor": _INK, "fgopacity": 1, "size": 6, "solidity": 0.25}
    return {"color": colour, "pattern": pattern, "line": {"width": 0}}


def background(cause: str) -> str:
    """For CSS."""
    colour, shape = _drawn(cause)
    return f"{_PATTERNS[shape]},{colour}"


def swatch(cause: str) -> str:
    """For `st.html`."""
    return f'<span class="swatch" style="background:{background(cause)}"></span>'


def cause_label(cause: str) -> str:
    return OWN_WORK if cause == OWN else cause
