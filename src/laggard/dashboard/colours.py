"""One look for each cause: its family's hue, and a pattern that tells the members apart."""

from typing import Any

from laggard.diagnosis.causes import LOOKS
from laggard.records.colours import Look
from laggard.records.verdicts import OWN, OWN_WORK, UNEXPLAINED

_INK = "rgba(0,0,0,0.5)"
_RISING, _FALLING, _LEVEL, _UPRIGHT = (
    f"repeating-linear-gradient({degrees}deg,{_INK} 0 1px,transparent 1px 4px)" for degrees in (135, 45, 0, 90)
)
_DOTS = f"radial-gradient({_INK} 1px,transparent 1.5px) 0 0/4px 4px"
_PLOTLY_PATTERNS = ("", "/", ".", "x", "-", "|")
_CSS_PATTERNS = ("none", _RISING, _DOTS, f"{_RISING},{_FALLING}", _LEVEL, _UPRIGHT)  # The same, in that order.


def look(cause: str) -> Look:
    """A cause that only a newer collector knows looks unexplained."""
    return LOOKS.get(cause, LOOKS[UNEXPLAINED])


def marker(cause: str) -> dict[str, Any]:
    """For a Plotly bar."""
    colour, index = look(cause)
    pattern = {"bgcolor": colour, "fgcolor": _INK, "fgopacity": 1, "size": 6, "solidity": 0.25}
    return {"color": colour, "pattern": pattern | {"shape": _PLOTLY_PATTERNS[index]}, "line": {"width": 0}}


def fill(colour: str, plotly_pattern: str | None) -> str:
    """A Plotly bar's look, for CSS."""
    return f"{_CSS_PATTERNS[_PLOTLY_PATTERNS.index(plotly_pattern or '')]},{colour}"


def swatch(cause: str) -> str:
    """For `st.html`."""
    colour, index = look(cause)
    return f'<span class="swatch" style="background:{fill(colour, _PLOTLY_PATTERNS[index])}"></span>'


def cause_label(cause: str) -> str:
    return OWN_WORK if cause == OWN else cause
