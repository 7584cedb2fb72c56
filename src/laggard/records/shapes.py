"""Request shapes: buckets of prompt length × output length, or else of payload size, named by their lower edge."""

from bisect import bisect_right
from collections.abc import Mapping
from itertools import product
from typing import Any, TypedDict

from laggard.records.rows import Request, Verdict

PROMPT_EDGES = (0, 128, 512, 2048, 8192, 32768)
OUTPUT_EDGES = (0, 32, 128, 512, 2048)
PAYLOAD_EDGES = (0, 1 << 10, 1 << 13, 1 << 16, 1 << 19, 1 << 22, 1 << 25)
UNKNOWN = -1
BY_PAYLOAD = -2  # In place of the output's bucket: the other side is then in bytes.

Shape = tuple[int, int]


class _TokenBounds(TypedDict):
    prompt_tokens: list[int | None] | None
    output_tokens: list[int | None] | None


class ShapeBounds(_TokenBounds, total=False):
    request_bytes: list[int | None] | None


def shape_of(request: Request | Verdict) -> Shape:
    if request.prompt_tokens is None and request.output_tokens is None and request.request_bytes is not None:
        return _bucket(request.request_bytes, PAYLOAD_EDGES), BY_PAYLOAD
    return _bucket(request.prompt_tokens, PROMPT_EDGES), _bucket(request.output_tokens, OUTPUT_EDGES)


def shape_bounds(shape: Shape) -> ShapeBounds:
    """Each side as [from, below]; the last bucket has no upper bound, and an unknown length no bounds."""
    if shape[1] == BY_PAYLOAD:
        return {"prompt_tokens": None, "output_tokens": None, "request_bytes": _bounds(shape[0], PAYLOAD_EDGES)}
    return {"prompt_tokens": _bounds(shape[0], PROMPT_EDGES), "output_tokens": _bounds(shape[1], OUTPUT_EDGES)}


def shape_label(shape: Mapping[str, Any]) -> str:
    """For one of a report's `shapes`."""
    if "request_bytes" in shape:
        low, below = (edge and edge >> 10 for edge in shape["request_bytes"])
        return f"{low:,}+ KiB" if below is None else f"{low:,}–{below:,} KiB"
    return f"{bounds_label(shape['prompt_tokens'])} × {bounds_label(shape['output_tokens'])}"


def bounds_label(bounds: list[int | None] | None) -> str:
    if bounds is None:
        return "unknown"
    low, below = bounds
    return f"{low}+" if below is None else f"{low}–{below - 1}"


def _bucket(tokens: int | None, edges: tuple[int, ...]) -> int:
    return UNKNOWN if tokens is None else edges[bisect_right(edges, tokens) - 1]


def _bounds(low: int, edges: tuple[int, ...]) -> list[int | None] | None:
    return None if low == UNKNOWN else [low, next((edge for edge in edges if edge > low), None)]


def shape_name(shape: Shape) -> str:
    """For URLs and objectives: `512x128`, `unknownx0`, or `1024bytes`."""
    if shape[1] == BY_PAYLOAD:
        return f"{shape[0]}bytes"
    return "x".join("unknown" if edge == UNKNOWN else str(edge) for edge in shape)


_SHAPES = [*product((UNKNOWN, *PROMPT_EDGES), (UNKNOWN, *OUTPUT_EDGES)), *product(PAYLOAD_EDGES, [BY_PAYLOAD])]
SHAPES_BY_NAME = {shape_name(shape): shape for shape in _SHAPES}
