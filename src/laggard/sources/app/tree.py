"""An application's spans as a tree, whatever is missing, repeated or circular among them, and its critical path."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from laggard.sources.spans import Kind, Span

ENTRIES = (Kind.SERVER, Kind.CONSUMER)


def roots_of(spans: list[Span]) -> list[Span]:
    """The spans without a parent; failing those, the ones where a caller from elsewhere came in."""
    ids = {span.span_id for span in spans}
    parentless = [span for span in spans if not span.parent_id]
    return parentless or [span for span in spans if span.kind in ENTRIES and span.parent_id not in ids]


class Tree:
    """Nothing here recurses, since a trace may be thousands of spans deep."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self.by_id = {span.span_id: span for span in spans}
        timely = sorted(self.by_id.values(), key=lambda span: (span.start_ns, span.span_id))
        self.roots = roots_of(timely)
        self.parent: dict[str, Span] = {}
        self.children: defaultdict[str, list[Span]] = defaultdict(list)
        self.order: list[Span] = []  # Each span comes just before its descendants.
        self._position: dict[str, int] = {}
        offspring = defaultdict(list)
        for span in timely:
            offspring[self._parent_id(span)].append(span)
        # What no top reaches hangs on a cycle, which is cut where the walk enters it.
        for top in (*offspring[""], *timely):
            self._walk(top, offspring)
        self._sizes = self.count(self.order)

    def below(self, span: Span) -> list[Span]:
        """The span and its descendants."""
        first = self._position[span.span_id]
        return self.order[first : first + self._sizes[span.span_id]]

    def count(self, marked: Iterable[Span]) -> Counter[str]:
        """By span id, how many of `marked` are that span or its descendants."""
        counts = Counter(span.span_id for span in marked)
        for span in reversed(self.order):
            if parent := self.parent.get(span.span_id):
                counts[parent.span_id] += counts[span.span_id]
        return counts

    def outermost(self, top: Span, marked: set[str]) -> list[Span]:
        """The marked spans from `top` down that lie in no other marked one."""
        found, waiting = [], [top]
        while waiting:
            span = waiting.pop()
            if span.span_id in marked:
                found.append(span)
            else:
                waiting += self.children[span.span_id]
        return sorted(found, key=lambda span: (span.start_ns, span.span_id))

    def _parent_id(self, span: Span) -> str:
        """A sole root takes in the spans whose parent was lost."""
        if span.parent_id in self.by_id:
            return span.parent_id
        return self.roots[0].span_id if len(self.roots) == 1 and span is not self.roots[0] else ""

    def _walk(self, top: Span, offspring: defaultdict[str, list[Span]]) -> None:
        waiting = [] if top.span_id in self._position else [top]
        while waiting:
            span = waiting.pop()
            self._position[span.span_id] = len(self.order)
            self.order.append(span)
            children = [child for child in offspring[span.span_id] if child.span_id not in self._position]
            self.children[span.span_id] = children
            self.parent |= {child.span_id: span for child in children}
            waiting += reversed(children)


class Piece(NamedTuple):
    start_ns: int
    end_ns: int
    span: Span


def critical_path(tree: Tree, root: Span, cuts_ns: Iterable[int]) -> list[Piece]:
    """For each moment of the root, the one span that it was waiting on. No piece has any of `cuts_ns` inside it."""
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
