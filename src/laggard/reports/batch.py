"""The requests that were in the engine with one request: in its steps, or in those that it waited through."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from laggard.diagnosis.columns import Columns
from laggard.diagnosis.evidence import Evidence
from laggard.diagnosis.model.runs import Runs
from laggard.diagnosis.verdict import MIN_SHARE_TO_BLAME
from laggard.records.answers.request import BatchMember, BatchMembers
from laggard.records.groups import grouped
from laggard.records.rows import Records, Request, Step
from laggard.records.summary import TimeRange
from laggard.records.verdicts import Charge

MAX_DRAWN, MAX_LISTED = 24, 1000
FINEST = 400  # Pieces of one kind that are less than 1/FINEST of the window apart are drawn as one.


class Piece(NamedTuple):
    """A stretch of time in which a request did one kind of thing."""

    start_ns: int
    end_ns: int
    kind: str


@dataclass
class Member:
    request: Request
    pieces: list[Piece] = field(default_factory=list)
    stored: bool = True  # False: only steps name it.


def from_steps(request: Request, others: list[Request], steps: list[Step]) -> list[Member]:
    """Follows joins and leaves, so a batch of thousands costs only its changes."""
    evidence = Evidence(request.replica, Records(requests=others), [request])
    runs = Runs(Columns.of(steps), evidence)
    # Under async scheduling a step begins while the one before still runs.
    before_ns = [0, *(step.end_ns for step in steps)]
    begins = [min(max(step.start_ns, t_ns), step.end_ns) for step, t_ns in zip(steps, before_ns, strict=False)]
    members = [Member(each, stored=n < len(evidence.requests)) for n, each in enumerate(runs.owners)]
    for owner, first, stop, prefill in zip(runs.owner, runs.first, runs.stop, runs.prefill, strict=True):
        piece = Piece(begins[first], steps[stop - 1].end_ns, "prefill" if prefill else "decode")
        members[owner].pieces.append(piece)
    return [member for member in members if member.pieces or member.request is request]


def from_overlap(request: Request, others: list[Request]) -> list[Member]:
    """By each one's own marks. Without the start of its prefill, the wait for its first token is not divided."""

    def pieces(each: Request) -> list[Piece]:
        if (first_ns := each.first_token_ns or each.first_chunk_ns) is None:
            return [Piece(each.start_ns, each.end_ns, "unmeasured")]
        kind = "prefill" if each.first_scheduled_ns else "first_token"
        return [Piece(each.first_scheduled_ns or each.start_ns, first_ns, kind), Piece(first_ns, each.end_ns, "decode")]

    others = [each for each in others if (each.id, each.start_ns) != (request.id, request.start_ns)]
    return [Member(each, pieces(each)) for each in (request, *others)]


def token_times(request: Request, members: list[Member], steps: list[Step]) -> list[int]:
    """The ends of the steps that gave it a token."""
    own, name = next(member for member in members if member.request is request), request.sequences[0]
    spans = iter(sorted(own.pieces))
    span, times = next(spans, None), []
    for step in steps:
        while span and span.end_ns < step.end_ns:
            span = next(spans, None)
        if span and span.start_ns < step.end_ns <= request.end_ns and name not in step.silent:
            times.append(step.end_ns)
    return times


class _Row(NamedTuple):
    member: Member
    pieces: list[Piece]  # Within the window.
    blamed_ms: dict[str, float]  # By cause.

    def ms(self) -> dict[str, float]:
        by_kind = grouped(self.pieces, lambda piece: piece.kind)
        return {kind: sum(end - start for start, end, _ in own) / 1e6 for kind, own in by_kind.items()}

    def blame_ms(self) -> float:
        return sum(self.blamed_ms.values())

    def weight(self) -> tuple[float, float, float]:
        ms = self.ms()
        return self.blame_ms(), ms.get("prefill", 0), sum(ms.values())


def describe_batch(
    request: Request, members: list[Member], charges: list[Charge], window: TimeRange, origin_ns: int
) -> BatchMembers:
    """The request, its culprits, and the others. Those with most blame or prefill are drawn, in order of arrival.

    Times count from `origin_ns`.
    """
    blame: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for charge in charges:
        for culprit in (each for each in charge.get("culprits", ()) if each.get("request", request.id) != request.id):
            blame[culprit["request"]][charge["cause"]] = culprit.get("ms", 0)
    rows = [_Row(each, list(_merged(each.pieces, window)), blame.get(each.request.id, {})) for each in members]
    own = next(row for row in rows if row.member.request is request)
    others = sorted((row for row in rows if row.pieces and row is not own), key=_Row.weight, reverse=True)
    # Most of a batch bears a little of the blame, and its victims too.
    most_ms = others[0].blame_ms() if others else 0
    least_ms = max(MIN_SHARE_TO_BLAME * (request.end_ns - request.start_ns) / 1e6, most_ms / 4)
    culprits = sum(bool(row.blamed_ms) and row.blame_ms() >= least_ms for row in others[: MAX_DRAWN - 1])
    others[culprits : MAX_DRAWN - 1] = sorted(
        others[culprits : MAX_DRAWN - 1], key=lambda row: row.member.request.start_ns
    )
    listed = [
        _listed(row, origin_ns, window if position < MAX_DRAWN else None, 0 < position <= culprits)
        for position, row in enumerate([own, *others][:MAX_LISTED])
    ]
    return {"window_ms": [(t_ns - origin_ns) / 1e6 for t_ns in window], "others": len(others), "members": listed}


def _listed(row: _Row, origin_ns: int, drawn_in: TimeRange | None, is_culprit: bool) -> BatchMember:
    def since(t_ns: int) -> float:
        return round((t_ns - origin_ns) / 1e6, 3)

    each, stored = row.member.request, row.member.stored
    pieces = None
    if drawn_in:
        drawn = [*_merged(_waiting(row.member), drawn_in), *row.pieces]
        pieces = [(since(start_ns), since(end_ns), kind) for start_ns, end_ns, kind in drawn]
    return {
        "id": each.id,
        "end_ns": each.end_ns if stored else None,
        "start_ms": since(each.start_ns) if stored else None,
        "tenant": each.tenant or None,
        "prompt_tokens": each.prompt_tokens,
        "output_tokens": each.output_tokens,
        "ms": row.ms(),
        "blamed_ms": row.blamed_ms,
        "pieces": pieces,
        "culprit": is_culprit,
    }


def _waiting(member: Member) -> list[Piece]:
    each = member.request
    never_served = not member.pieces and each.outcome != "completed"
    until_ns = each.first_scheduled_ns or (each.end_ns if never_served else None)
    return [Piece(each.start_ns, until_ns, "waiting")] if until_ns else []


def _merged(pieces: list[Piece], window: TimeRange) -> Iterator[Piece]:
    apart_ns = (window.end_ns - window.start_ns) // FINEST
    cut = (Piece(max(since, window.start_ns), min(to, window.end_ns), kind) for since, to, kind in pieces)
    for kind, own in grouped(
        (piece for piece in cut if piece.start_ns < piece.end_ns), lambda piece: piece.kind
    ).items():
        own.sort()
        since, until, _ = own[0]
        for start_ns, end_ns, _ in own[1:]:
            if start_ns - until > apart_ns:
                yield Piece(since, until, kind)
                since = start_ns
            until = max(until, end_ns)
        yield Piece(since, until, kind)
