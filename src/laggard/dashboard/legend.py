"""A figure's legend, as HTML. It wraps at any width, where Plotly's own would cover the chart or hide entries."""

from collections.abc import Iterable
from typing import Any

from laggard.dashboard import colours

_DASHES = {"dash": "dashed", "dot": "dotted"}
_SYMBOLS = {"triangle-right": "▶", "triangle-left": "◀", "diamond": "◆", "square": "■", "line-ns": "┃"}


def legend(traces: Iterable[Any]) -> str:
    """An entry for each name, which is HTML already. A trace without one, or with `showlegend=False`, has none."""
    keys = {trace.name: _key(trace) for trace in traces if trace.name and trace.showlegend is not False}
    return "".join(f"<span>{key}{name}</span>" for name, key in keys.items())


def _key(trace: Any) -> str:
    marker = trace.marker
    if trace.type == "bar":
        outline = f";border:1.5px solid {marker.line.color}" if marker.line.width else ""
        return f'<i class="swatch" style="background:{colours.fill(marker.color, marker.pattern.shape)}{outline}"></i>'
    if "lines" in trace.mode:
        dash = _DASHES.get(trace.line.dash, "solid")
        return f'<i class="stroke" style="border-top:2px {dash} {trace.line.color}"></i>'
    return f'<i style="color:{marker.color or marker.line.color}">{_SYMBOLS.get(marker.symbol, "●")}</i> '
