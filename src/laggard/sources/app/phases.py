"""Sorts an application's spans into phases: by attribute, then by the config's rules, then by convention."""

from typing import NamedTuple

from laggard.runtime.config.flow_rules import FLOW_PHASES, PHASE_ATTRIBUTE, UNATTRIBUTED, FlowRules, respelled
from laggard.sources.app import conventions as says
from laggard.sources.app.calls import Call
from laggard.sources.app.tree import Tree
from laggard.sources.spans import Span

ANSWERING = ("generation", "stream")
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


class Sorting(NamedTuple):
    phase: str = UNATTRIBUTED
    stated: bool = False  # By an attribute or a rule, not guessed.
    inherited: bool = False


def stated_phase(span: Span, rules: FlowRules) -> str | None:
    phase = respelled(str(span.attributes.get(PHASE_ATTRIBUTE, "")))
    return phase if phase in FLOW_PHASES else rules.phase_of(span.name)


def sort_spans(tree: Tree, calls: list[Call], rules: FlowRules) -> dict[str, Sorting]:
    """By span id. A call that nothing else claims is `generation`, for the flow to split."""
    attempts = {attempt.span.span_id for call in calls for attempt in call}
    first_attempts = tree.count(call[0].span for call in calls)
    answers = tree.count(call[-1].span for call in calls if not says.embeds(call[-1].span))
    sortings: dict[str, Sorting] = {}
    passed_on: dict[str, Sorting] = {}
    in_call: set[str] = set()
    top = ""
    for span in tree.order:
        key, parent = span.span_id, tree.parent.get(span.span_id)
        above = passed_on[parent.span_id] if parent else Sorting()
        open_to_guess = above.phase in (UNATTRIBUTED, *ANSWERING)
        top = top if parent else key
        if key in attempts or (parent and parent.span_id in in_call):
            in_call.add(key)
        part_of_call = key in in_call and not says.fetches(span)
        guess = _guess(span, bool(first_attempts[key])) if parent and not part_of_call else None
        own, encloses = above, False
        if stated := stated_phase(span, rules):
            own = Sorting(stated, stated=True)
        elif key in attempts and open_to_guess:
            own = Sorting("context" if says.embeds(span) else "generation")
        elif guess == "fallback":
            own = Sorting(guess)
        elif guess and open_to_guess:
            # A router or a chain around every answer must not pass its phase on to them.
            own, encloses = Sorting(guess), 0 < answers[key] == answers[top]
        sortings[key] = own
        passed_on[key] = above if encloses else own._replace(inherited=True)
    return sortings


def _guess(span: Span, begins_call: bool) -> str | None:
    """A retry wrapper, or a `generate` around a call, is there on good days too, and says nothing of its own time."""
    if says.named_as_retry(span):
        return None if begins_call else "fallback"
    if says.fetches(span) or says.text("database", span):
        return "context"
    words = says.words(span.name) | says.words(says.text("operation", span))
    phase = next((phase for phase, known in _PHASE_WORDS.items() if known & words), None)
    return None if phase == "generation" and begins_call else phase
