"""The critical path: for each moment of a root span, the one span that it was waiting on."""

import heapq
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from laggard.sources.app.tree import Tree
from laggard.sources.spans import Span


class Piece(NamedTuple):
    start_ns: int
    end_ns: int
    span: Span


def critical_path(tree: Tree, root: Span, cuts_ns: Iterable[int]) -> list[Piece]:
    """Pieces that cover the root without gap or overlap, and have none of `cuts_ns` inside them."""
    layers = _layers(tree, root)
    edges = {t_ns for piece in layers for t_ns in (piece.start_ns, piece.end_ns)}
    edges.update(t_ns for t_ns in cuts_ns if root.start_ns < t_ns < root.end_ns)
    to_begin = sorted(range(len(layers)), key=lambda n: -layers[n].start_ns)
    begun: list[int] = []  # Negated, so that the heap gives the topmost layer.
    path = []
    for start_ns, end_ns in pairwise(sorted(edges)):
        while to_begin and layers[to_begin[-1]].start_ns <= start_ns:
            heapq.heappush(begun, -to_begin.pop())
        while layers[-begun[0]].end_ns <= start_ns:
            heapq.heappop(begun)
        path.append(Piece(start_ns, end_ns, layers[-begun[0]].span))
    return path


def _layers(tree: Tree, root: Span) -> list[Piece]:
    """Every span, clipped to its parent. Where two overlap, the later one in the list has the time."""
    layers, waiting = [], [Piece(root.start_ns, root.end_ns, root)]
    while waiting:
        piece = waiting.pop()
        if piece.start_ns < piece.end_ns:
            layers.append(piece)
            for child in _by_claim(tree.children[piece.span.span_id], piece.span.end_ns):
                waiting.append(Piece(max(child.start_ns, piece.start_ns), min(child.end_ns, piece.end_ns), child))
    return layers


def _by_claim(children: list[Span], until_ns: int) -> list[Span]:
    """First those that were waited for: the last to end, then the last to end before that one began, and so on.

    The others ran beside them or outlived their parent, and get only the time that is left.
    """
    waited, beside = [], []
    for child in sorted(children, key=lambda child: (-child.end_ns, child.start_ns)):
        if child.end_ns <= until_ns:
            waited.append(child)
            until_ns = child.start_ns
        else:
            beside.append(child)
    return waited + beside
