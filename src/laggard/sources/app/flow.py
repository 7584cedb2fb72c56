"""Divides the time of an application's request among its phases."""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from laggard.records.rows import Flow, Request
from laggard.runtime.config.flow_rules import FLOW_PHASES, PHASE_ATTRIBUTE, TOTAL, UNATTRIBUTED, FlowRules, respelled
from laggard.sources.app import conventions
from laggard.sources.app.calls import Call, CallSpans, ended_early
from laggard.sources.app.tree import Piece, Tree, critical_path
from laggard.sources.spans import Span

_ANSWERING = ("generation", "stream")
# A name with the words of several phases gets the first.
_WORDS = {
    "finalisation": "finalise finalize finalisation finalization postprocess postprocessing",
    "input": "input validate validation guardrail guardrails moderate moderation auth authenticate authorize "
    "sanitize sanitise preprocess preprocessing",
    "context": "context retrieve retrieval retriever rerank reranker reranking search embed embedding embeddings tool",
    "route": "route router routing",
    "stream": "stream streaming",
    "generation": "generate generation",
}
_PHASE_WORDS = {phase: frozenset(words.split()) for phase, words in _WORDS.items()}


class _SpanPhase(NamedTuple):
    phase: str = UNATTRIBUTED
    stated: bool = False  # By an attribute or a rule, not guessed.
    inherited: bool = False


def _stated_phase(span: Span, rules: FlowRules) -> str | None:
    phase = respelled(str(span.attributes.get(PHASE_ATTRIBUTE, "")))
    return phase if phase in FLOW_PHASES else rules.phase_of(span.name)


def _span_phases(tree: Tree, calls: list[Call], rules: FlowRules) -> dict[str, _SpanPhase]:
    """By attribute, else by rule, else by convention. An unclaimed call is `generation`, for `_divide` to split."""
    attempts = {attempt.span.span_id for call in calls for attempt in call}
    first_attempts = tree.count(call[0].span for call in calls)
    answers = tree.count(call[-1].span for call in calls if not conventions.embeds(call[-1].span))
    phases: dict[str, _SpanPhase] = {}
    passed_on: dict[str, _SpanPhase] = {}
    in_call: set[str] = set()
    top = ""
    for span in tree.order:
        key, parent = span.span_id, tree.parent.get(span.span_id)
        above = passed_on[parent.span_id] if parent else _SpanPhase()
        open_to_guess = above.phase in (UNATTRIBUTED, *_ANSWERING)
        top = top if parent else key
        if key in attempts or (parent and parent.span_id in in_call):
            in_call.add(key)
        part_of_call = key in in_call and not conventions.fetches(span)
        guess = _guess(span, bool(first_attempts[key])) if parent and not part_of_call else None
        own, encloses = above, False
        if stated := _stated_phase(span, rules):
            own = _SpanPhase(stated, stated=True)
        elif key in attempts and open_to_guess:
            own = _SpanPhase("context" if conventions.embeds(span) else "generation")
        elif guess == "fallback":
            own = _SpanPhase(guess)
        elif guess and open_to_guess:
            # A router or a chain around every answer must not pass its phase on to them.
            own, encloses = _SpanPhase(guess), 0 < answers[key] == answers[top]
        phases[key] = own
        passed_on[key] = above if encloses else own._replace(inherited=True)
    return phases


def _guess(span: Span, begins_call: bool) -> str | None:
    """A retry wrapper, or a `generate` around a call, is there on good days too, and says nothing of its own time."""
    if conventions.named_as_retry(span):
        return None if begins_call else "fallback"
    if conventions.fetches(span) or conventions.text("database", span):
        return "context"
    words = conventions.words(span.name) | conventions.words(conventions.text("operation", span))
    phase = next((phase for phase, known in _PHASE_WORDS.items() if known & words), None)
    return None if phase == "generation" and begins_call else phase


MAX_REQUEST_IDS = 256


@dataclass
class _TimedCall:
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
    phases = _span_phases(tree, [each.call for each in timed], rules)
    owners = {span.span_id: each for each in timed for attempt in each.call for span in tree.below(attempt.span)}
    last_attempts = {each.call[-1].span.span_id: each for each in timed}
    flows = []
    for root in tree.roots:
        spans = tree.below(root)
        inside = [last_attempts[span.span_id] for span in spans if span.span_id in last_attempts]
        # A call on its own is all told by its row.
        if (inside and root.span_id not in owners) or any(_stated_phase(span, rules) for span in spans):
            spent_ns = _divide(tree, root, inside, owners, phases)
            flows.append(_flow(root, spent_ns, [each.row.id for each in inside], rules))
    return flows


def _time_calls(tree: Tree, calls: list[tuple[Call, Request]], served: list[Request]) -> list[_TimedCall]:
    """An engine's row lends its first token to the call above it, or stands in for a call that has no span."""
    timed = [_TimedCall(call, row, row.first_chunk_ns) for call, row in calls]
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
            timed.append(_TimedCall([CallSpans([span], [span])], seen, first_ns and first_ns + skew_ns))
    return timed


def _skew_ns(row: Request, start_ns: int, end_ns: int) -> int:
    """The engine has its own clock. This is the least shift that puts its row within the time of its caller."""
    return max(start_ns - row.start_ns, min(0, end_ns - row.end_ns))


def _divide(
    tree: Tree, root: Span, inside: list[_TimedCall], owners: dict[str, _TimedCall], phases: dict[str, _SpanPhase]
) -> Counter[str]:
    retries_from = sorted(each.row.start_ns for each in inside if each.row.attempt_ns)
    retries_until = sorted(each.row.attempt_ns for each in inside if each.row.attempt_ns)
    cuts_ns = [*retries_from, *retries_until, *(each.first_token_ns or 0 for each in inside)]
    path, last_token_ns = [], None
    for piece in critical_path(tree, root, cuts_ns):
        own, owner = phases[piece.span.span_id], owners.get(piece.span.span_id)
        retrying = bisect_right(retries_from, piece.start_ns) > bisect_right(retries_until, piece.start_ns)
        phase = _phase(piece, own, owner, retrying)
        path.append((piece, phase, own.stated or phase == "fallback"))
        answered_late = owner and own.phase == "fallback" and piece.start_ns >= owner.wasted_until_ns
        if phase in _ANSWERING or answered_late:
            last_token_ns = piece.end_ns
        elif owner and own.phase in _ANSWERING:
            last_token_ns = None  # It asked the model again, so what came before was not the answer.
    spent_ns: Counter[str] = Counter()
    for piece, phase, certain in path:
        finalising = last_token_ns is not None and piece.start_ns >= last_token_ns and not certain
        spent_ns["finalisation" if finalising else phase] += piece.end_ns - piece.start_ns
    return spent_ns


def _phase(piece: Piece, own: _SpanPhase, owner: _TimedCall | None, retrying: bool) -> str:
    if owner is None:
        backs_off = retrying and (own.inherited or own.phase in (UNATTRIBUTED, *_ANSWERING))
        return "fallback" if backs_off else own.phase
    if piece.start_ns < owner.wasted_until_ns:
        return "fallback"
    if own.phase == "generation" and owner.first_token_ns and piece.start_ns >= owner.first_token_ns:
        return "stream"
    return own.phase


def _flow(root: Span, spent_ns: Counter[str], request_ids: list[str], rules: FlowRules) -> Flow:
    route = conventions.route_of(root)
    budgets_ms = rules.budgets_of(route)
    phases = [phase for phase in (*FLOW_PHASES, UNATTRIBUTED) if spent_ns[phase]]
    return Flow(
        id=root.trace_id,
        start_ns=root.start_ns,
        end_ns=root.end_ns,
        outcome=conventions.outcome(root),
        service=root.service,
        route=route,
        phases=phases,
        phase_ms=[spent_ns[phase] / 1e6 for phase in phases],
        budget_ms=[budgets_ms.get(phase) for phase in phases],
        total_budget_ms=budgets_ms.get(TOTAL),
        request_ids=request_ids[:MAX_REQUEST_IDS],
    )
