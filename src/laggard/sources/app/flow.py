"""Divides the time of an application's request among its phases."""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass

from laggard.records.rows import Flow, Request
from laggard.runtime.config.flow_rules import FLOW_PHASES, TOTAL, UNATTRIBUTED, FlowRules
from laggard.sources.app import conventions as says
from laggard.sources.app.calls import Call, CallSpans, ended_early
from laggard.sources.app.critical_path import Piece, critical_path
from laggard.sources.app.phases import ANSWERING, Sorting, sort_spans, stated_phase
from laggard.sources.app.tree import Tree
from laggard.sources.spans import Span

MAX_REQUEST_IDS = 256


@dataclass
class _Timed:
    """A call, with the moments at which its time passes from one phase to the next."""

    call: Call
    row: Request
    first_token_ns: int | None

    @property
    def wasted_until_ns(self) -> int:
        return self.row.end_ns if self.row.outcome == "failed" else self.row.attempt_ns or self.row.start_ns


def find_flows(tree: Tree, calls: list[tuple[Call, Request]], served: list[Request], rules: FlowRules) -> list[Flow]:
    timed = _time_calls(tree, calls, served)
    tree = Tree([*tree.order, *(each.call[-1].span for each in timed)])
    sortings = sort_spans(tree, [each.call for each in timed], rules)
    owners = {span.span_id: each for each in timed for attempt in each.call for span in tree.below(attempt.span)}
    last_attempts = {each.call[-1].span.span_id: each for each in timed}
    flows = []
    for root in tree.roots:
        spans = tree.below(root)
        inside = [last_attempts[span.span_id] for span in spans if span.span_id in last_attempts]
        # A call on its own is all told by its row.
        if (inside and root.span_id not in owners) or any(stated_phase(span, rules) for span in spans):
            spent_ns = _divide(tree, root, inside, owners, sortings)
            flows.append(_flow(root, spent_ns, [each.row.id for each in inside], rules))
    return flows


def _time_calls(tree: Tree, calls: list[tuple[Call, Request]], served: list[Request]) -> list[_Timed]:
    """An engine's row lends its first token to the call above it, or stands in for a call that has no span."""
    timed = [_Timed(call, row, row.first_chunk_ns) for call, row in calls]
    owners = {span_id: each for each in timed for span_id in each.row.span_ids}
    last_attempts = {span.span_id for call, _ in calls for span in tree.below(call[-1].span)}
    # Of a disaggregated request's legs, and of resends, the last to end is the one that answered.
    for number, row in enumerate(sorted(served, key=lambda row: -row.end_ns)):
        first_ns = row.first_token_ns or row.first_chunk_ns
        if owner := owners.get(row.parent_span_id):
            if owner.first_token_ns is None and first_ns and row.parent_span_id in last_attempts:
                owner.first_token_ns = first_ns + _skew_ns(row, owner.wasted_until_ns, owner.row.end_ns)
        elif parent := tree.by_id.get(row.parent_span_id):
            if ended_early(parent, row):
                parent = tree.parent.get(parent.span_id, parent)
            skew_ns = _skew_ns(row, parent.start_ns, parent.end_ns)
            seen = Request(row.id, row.start_ns + skew_ns, row.end_ns + skew_ns, row.outcome)
            span = Span(parent.trace_id, f"served {number}", parent.span_id, "", seen.start_ns, seen.end_ns)
            timed.append(_Timed([CallSpans([span], [span])], seen, first_ns and first_ns + skew_ns))
    return timed


def _skew_ns(row: Request, start_ns: int, end_ns: int) -> int:
    """The engine has its own clock. This is the least shift that puts its row within the time of its caller."""
    return max(start_ns - row.start_ns, min(0, end_ns - row.end_ns))


def _divide(
    tree: Tree, root: Span, inside: list[_Timed], owners: dict[str, _Timed], sortings: dict[str, Sorting]
) -> Counter[str]:
    retries_from = sorted(each.row.start_ns for each in inside if each.row.attempt_ns)
    retries_until = sorted(each.row.attempt_ns for each in inside if each.row.attempt_ns)
    cuts_ns = [*retries_from, *retries_until, *(each.first_token_ns or 0 for each in inside)]
    path, last_token_ns = [], None
    for piece in critical_path(tree, root, cuts_ns):
        sorting, owner = sortings[piece.span.span_id], owners.get(piece.span.span_id)
        retrying = bisect_right(retries_from, piece.start_ns) > bisect_right(retries_until, piece.start_ns)
        phase = _phase(piece, sorting, owner, retrying)
        path.append((piece, phase, sorting.stated or phase == "fallback"))
        answered_late = owner and sorting.phase == "fallback" and piece.start_ns >= owner.wasted_until_ns
        if phase in ANSWERING or answered_late:
            last_token_ns = piece.end_ns
        elif owner and sorting.phase in ANSWERING:
            last_token_ns = None  # It asked the model again, so what came before was not the answer.
    spent_ns: Counter[str] = Counter()
    for piece, phase, certain in path:
        finalising = last_token_ns is not None and piece.start_ns >= last_token_ns and not certain
        spent_ns["finalisation" if finalising else phase] += piece.end_ns - piece.start_ns
    return spent_ns


def _phase(piece: Piece, sorting: Sorting, owner: _Timed | None, retrying: bool) -> str:
    if owner is None:
        backs_off = retrying and (sorting.inherited or sorting.phase in (UNATTRIBUTED, *ANSWERING))
        return "fallback" if backs_off else sorting.phase
    if piece.start_ns < owner.wasted_until_ns:
        return "fallback"
    if sorting.phase == "generation" and owner.first_token_ns and piece.start_ns >= owner.first_token_ns:
        return "stream"
    return sorting.phase


def _flow(root: Span, spent_ns: Counter[str], request_ids: list[str], rules: FlowRules) -> Flow:
    route = says.route_of(root)
    budgets_ms = rules.budgets_of(route)
    phases = [phase for phase in (*FLOW_PHASES, UNATTRIBUTED) if spent_ns[phase]]
    return Flow(
        id=root.trace_id,
        start_ns=root.start_ns,
        end_ns=root.end_ns,
        outcome=says.outcome(root),
        service=root.service,
        route=route,
        phases=phases,
        phase_ms=[spent_ns[phase] / 1e6 for phase in phases],
        budget_ms=[budgets_ms.get(phase) for phase in phases],
        total_budget_ms=budgets_ms.get(TOTAL),
        request_ids=request_ids[:MAX_REQUEST_IDS],
    )
