"""Joins some views again with all that may be of the same calls, and revises the stored requests."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from laggard.records.ids import shared_id
from laggard.records.legs import has_legs, leg_name, prefill_leg_name
from laggard.records.rows import Request, Trace, Verdict
from laggard.records.times import MINUTE
from laggard.sources.join.merge import Seen
from laggard.sources.join.rejoin import JoinedRequest, rejoin
from laggard.store import inbox
from laggard.store.database import Database
from laggard.store.inbox import Kept, Stored, View
from laggard.store.write import revise

AT_ONCE = 1000
MAX_GAP_NS = 10 * MINUTE  # Between the rows that are looked up together.
MAX_HOPS = 3  # A view may share an id with a second, which shares a trace with a third.
Key = tuple[int, int]  # A view's.
Item = TypeVar("Item")


class Unstored(NamedTuple):
    """A call that has no request yet."""

    request: Request
    views: list[View]
    stored_s: int  # When the last of its views came.


class Family:
    """Views that may be of the same calls, with every stored request that was made from any of them."""

    def __init__(self, database: Database, rows: Sequence[Request]) -> None:
        self._database = database
        self._kept: dict[Key, Kept] = {}
        self._stored: dict[object, Stored] = {}
        asked: set[object] = set()
        for _ in range(MAX_HOPS):
            if not (rows := [row for row in rows if not asked.issuperset(_clues(row))]):
                break
            for some in near_in_time(rows, lambda row: row.end_ns):
                self._add(*inbox.related(database, some, asked))
                asked.update(clue for row in some for clue in _clues(row))
            rows = [each.view.request for each in self._kept.values()]
            rows += [each.request for each in self._stored.values()]
        # The owner of a view that only the last hop found may be unknown, and the view would then count twice.
        owned = self._parts()
        for key, each in list(self._kept.items()):
            if key[0] not in owned and not asked.issuperset(_clues(each.view.request)):
                del self._kept[key]

    @property
    def view_keys(self) -> Iterable[Key]:
        return self._kept.keys()

    def revise(self, must_wait: Callable[[Unstored], bool]) -> list[Request]:
        """Writes what has changed, but for the new calls that `must_wait`. Returns the requests as they now stand."""
        views, own_views = self._views()
        by_row = {id(view.request): view for view in views.values()}
        owned = self._parts()
        wanted: list[tuple[Stored, Trace | None]] = []
        calls = rejoin([Seen(view.request, view.trace) for view in views.values()])
        self._write_legs(calls)
        for joined in calls:
            members = [by_row[id(row)] for row in joined.views]
            if len(members) == 1 and (own := own_views.get(members[0].key)) and own.request == joined.result.request:
                wanted.append((own, None))
            elif any(view.key in own_views or view.request.end_ns in owned for view in members) or not must_wait(
                Unstored(joined.result.request, members, max(self._kept[view.key].stored_s for view in members))
            ):
                wanted.append((_as_stored(joined, members), joined.result.trace))
        self._write(wanted, {each.key: views[key] for key, each in own_views.items()})
        return [each.request for each, _ in wanted]

    def _parts(self) -> set[int]:
        """The ends of the views that the stored requests were made from."""
        return {end_ns for each in self._stored.values() for end_ns in each.parts}

    def _add(self, kept: Iterable[Kept], stored: Iterable[Stored]) -> None:
        self._kept |= {each.view.key: each for each in kept}
        self._stored |= {each.key: each for each in stored}
        if unread := self._parts() - {end_ns for end_ns, _ in self._kept}:
            self._kept |= {each.view.key: each for each in inbox.kept_at(self._database, unread)}

    def _views(self) -> tuple[dict[Key, View], dict[Key, Stored]]:
        """All of them, and the requests that are their own view: a sender's, or one whose parts have expired."""
        known = {end_ns for end_ns, _ in self._kept}
        whole = [each for each in self._stored.values() if not each.joined or not known.issuperset(each.parts)]
        traces = inbox.traces_of(self._database, whole)
        views = {key: each.view for key, each in self._kept.items() if not each.is_withdrawn}
        own_views = {}
        for each in whole:
            view = View(each.request, traces.get(each.key), each.imported)
            if view.key not in views or view.trace:
                views[view.key] = view
            own_views[view.key] = each
        return views, own_views

    def _write_legs(self, calls: list[JoinedRequest]) -> None:
        """A prefill leg is evidence for its neighbours' verdicts, so it does not wait for the rest of its call."""
        wanted = {leg_name(leg): leg for call in calls if (leg := call.prefill_leg)}
        ours = {prefill_leg_name(each.request) for each in self._stored.values() if has_legs(each.request)}
        ours |= {leg_name(row) for call in calls if call.prefill_leg for row in call.views} | wanted.keys()
        stored = {leg_name(leg): leg for leg in inbox.legs_at(self._database, (end_ns or 0 for end_ns, *_ in ours))}
        held = {prefill_leg_name(call.result.request) for call in calls}
        new = [leg for name, leg in wanted.items() if stored.get(name) != leg]
        gone = [_bare(leg) for name, leg in stored.items() if name in ours and name not in held]
        revise(self._database, "legs", new + gone, deleted=[False] * len(new) + [True] * len(gone))

    def _write(self, wanted: list[tuple[Stored, Trace | None]], own_views: dict[object, View]) -> None:
        """In an order that a crash cannot spoil: whatever is left undone is found to differ the next time."""
        database, keys = self._database, {each.key for each, _ in wanted}
        new = [(each, trace) for each, trace in wanted if self._stored.get(each.key) != each]
        gone = [each for each in self._stored.values() if each.key not in keys]
        replaced = gone + [self._stored[each.key] for each, _ in new if each.key in self._stored]
        if not (new or gone):
            return
        inbox.keep(
            database, [own_views[each.key] for each in replaced if each.key in own_views], database.next_revision()
        )

        traced = {each.key: trace for each, trace in new if trace}
        untraced = [key for key in inbox.traces_of(database, replaced) if key not in traced]
        revise(
            database,
            "traces",
            [*traced.values(), *(Trace(name, end_ns, replica) for end_ns, name, replica, _ in untraced)],
            joined=[key[3] for key in (*traced, *untraced)],
            deleted=[False] * len(traced) + [True] * len(untraced),
        )

        # A verdict that still fits stands until it is made again. The others go at once.
        fitting = {_as_judged(each.request) for each, _ in wanted}
        unfit = [each.request for each in replaced if _as_judged(each.request) not in fitting]
        verdicts = [Verdict(row.id, row.end_ns, 0, 0, 0, replica=row.replica) for row in unfit]
        revise(database, "verdicts", verdicts, deleted=[True] * len(verdicts))

        rows = [each for each, _ in new] + [each._replace(request=_bare(each.request), parts=[0]) for each in gone]
        revise(
            database,
            "requests",
            [each.request for each in rows],
            joined=[each.joined for each in rows],
            parts=[each.parts for each in rows],
            imported=[each.imported for each in rows],
            deleted=[False] * len(new) + [True] * len(gone),
        )


def near_in_time(items: Iterable[Item], time_ns: Callable[[Item], int]) -> Iterator[list[Item]]:
    some: list[Item] = []
    for item in sorted(items, key=time_ns):
        if some and (len(some) >= AT_ONCE or time_ns(item) - time_ns(some[-1]) > MAX_GAP_NS):
            yield some
            some = []
        some.append(item)
    if some:
        yield some


def _as_stored(joined: JoinedRequest, members: list[View]) -> Stored:
    parts = sorted({view.request.end_ns for view in members})
    return Stored(joined.result.request, True, parts, all(view.imported for view in members))


def _clues(row: Request) -> list[object]:
    """What it may be found by. Its size counts only at its own time."""
    return [shared_id(row), row.trace_id, ("leg", row.leg_key), (row.request_bytes, row.end_ns)]


def _as_judged(row: Request) -> tuple[object, ...]:
    return row.end_ns, row.id, row.replica, row.start_ns, row.outcome, row.first_token_ns, row.first_chunk_ns


def _bare(row: Request) -> Request:
    """Only its key, which is all that a withdrawal needs."""
    return Request(row.id, row.end_ns, row.end_ns, replica=row.replica)
