"""An application's spans as a tree, whatever is missing, repeated or circular among them."""

from collections import Counter, defaultdict
from collections.abc import Iterable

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
