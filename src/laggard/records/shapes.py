"""Request shapes: buckets of prompt length × output length. A bucket is named by its lower edge."""

from bisect import bisect_right

from laggard.records.rows import Request

PROMPT_EDGES = (0, 128, 512, 2048, 8192, 32768)
OUTPUT_EDGES = (0, 32, 128, 512, 2048)
UNKNOWN = -1

Shape = tuple[int, int]


def shape_of(request: Request) -> Shape:
    return _bucket(request.prompt_tokens, PROMPT_EDGES), _bucket(request.output_tokens, OUTPUT_EDGES)


def shape_bounds(shape: Shape) -> dict[str, list[int | None] | None]:
    """Each side as [from, below]; the last bucket has no upper bound, and an unknown length no bounds."""
    return {"prompt_tokens": _bounds(shape[0], PROMPT_EDGES), "output_tokens": _bounds(shape[1], OUTPUT_EDGES)}


def bounds_label(bounds: list[int | None] | None) -> str:
    if bounds is None:
        return "unknown"
    low, below = bounds
    return f"{low}+" if below is None else f"{low}–{below - 1}"


def _bucket(tokens: int | None, edges: tuple[int, ...]) -> int:
    return UNKNOWN if tokens is None else edges[bisect_right(edges, tokens) - 1]


def _bounds(low: int, edges: tuple[int, ...]) -> list[int | None] | None:
    return None if low == UNKNOWN else [low, next((edge for edge in edges if edge > low), None)]
