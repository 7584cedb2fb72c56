"""Finds an application's calls to models, however many wrappers and attempts each became, and makes a row of each."""

import heapq
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from laggard.records.rows import Request
from laggard.sources.app import conventions
from laggard.sources.app.tree import ENTRIES, Tree
from laggard.sources.spans import Kind, Span

_CLOCK_DRIFT = 0.01  # Between two hosts' readings of one duration.


@dataclass
class CallSpans:
    """A span around one call, with the spans within it that tell of the same call."""

    layers: list[Span]  # From the outermost to the one that reached the model last.
    sends: list[Span]  # Each time that it went upstream. More than one if a library within it retried.

    @property
    def span(self) -> Span:
        return self.layers[0]


Call = list[CallSpans]  # All but the last one failed.


def find_calls(tree: Tree, served: list[Request]) -> list[Call]:
    attempts = _model_attempts(tree)
    taken = {span.span_id for attempt in attempts for span in tree.below(attempt.span)}
    attempts += [
        CallSpans([span], [span]) for span in _plain_callers(tree, served, attempts) if span.span_id not in taken
    ]
    scopes, peers = _scopes(tree), defaultdict(list)
    for attempt in sorted(attempts, key=lambda attempt: (attempt.span.start_ns, attempt.span.span_id)):
        peers[scopes[attempt.span.span_id], conventions.embeds(attempt.span)].append(attempt)
    return [call for group in peers.values() for call in _fold(group)]


def ended_early(span: Span, row: Request) -> bool:
    """An HTTP client's span often ends at the headers, while the engine streams on."""
    shorter = span.end_ns - span.start_ns < (row.end_ns - row.start_ns) * (1 - _CLOCK_DRIFT)
    return shorter and span.kind == Kind.CLIENT and conventions.outcome(span) == "completed"


def _model_attempts(tree: Tree) -> list[CallSpans]:
    models = [span for span in tree.order if conventions.calls_model(span)]
    nested = tree.count(models)
    innermost = {span.span_id for span in models if nested[span.span_id] == 1}
    answers = tree.count(
        span for span in models if span.span_id in innermost and conventions.outcome(span) == "completed"
    )
    tools = tree.count(filter(conventions.fetches, tree.order))
    embeddings = tree.count(filter(conventions.embeds, models))

    def only_wraps(span: Span) -> bool:
        """A chain may name its model too, but it has more in it than one call."""
        key = span.span_id
        if span.kind in ENTRIES or answers[key] > 1 or tools[key] or (embeddings[key] and not conventions.embeds(span)):
            return False
        return all(nested[child.span_id] for child in tree.children[key])

    outer_ids = innermost | {span.span_id for span in models if only_wraps(span)}
    http = {span.span_id for span in tree.order if span.kind == Kind.CLIENT and conventions.text("method", span)}
    attempts = []
    for top in (span for span in tree.order if span.span_id not in tree.parent):
        for outer in tree.outermost(top, outer_ids):
            inner = _tries(outer, tree.outermost(outer, innermost))
            sends = [send for span in inner for send in _tries(span, tree.outermost(span, http)) or [span]]
            layers = [inner[-1]]
            while layers[-1] is not outer:
                layers.append(tree.parent[layers[-1].span_id])
            attempts.append(CallSpans([span for span in reversed(layers) if conventions.calls_model(span)], sends))
    return attempts


def _tries(around: Span, spans: list[Span]) -> list[Span]:
    """The span that answered, or else the last, after those that had failed by the time it began."""
    answered = [span for span in spans if conventions.outcome(span) == conventions.outcome(around) == "completed"]
    last = (answered or spans)[-1:]
    failed = [span for span in spans if span is not last[0] and conventions.outcome(span) != "completed"]
    return [span for span in failed if span.end_ns <= last[0].start_ns] + last


def _plain_callers(tree: Tree, served: list[Request], attempts: list[CallSpans]) -> Iterator[Span]:
    """Client spans that say nothing of a model but reached an engine, and their siblings that failed to."""
    callers = {
        span.span_id: span
        for row in served
        if (span := tree.by_id.get(row.parent_span_id)) and span.kind == Kind.CLIENT and not ended_early(span, row)
    }
    alike = {(span.parent_id, span.name, conventions.address(span)) for span in callers.values()}
    found = [
        span
        for span in tree.order
        if span.span_id in callers
        or (
            (span.parent_id, span.name, conventions.address(span)) in alike and conventions.outcome(span) != "completed"
        )
    ]
    within = tree.count([*found, *(attempt.span for attempt in attempts)])
    return (span for span in found if within[span.span_id] == 1)


def _scopes(tree: Tree) -> dict[str, str]:
    """Attempts follow one another only within a scope: siblings, and all that lies in a retry wrapper among them."""
    scopes: dict[str, str] = {}
    wrapped = set()
    for span in tree.order:
        scopes[span.span_id] = scopes[span.parent_id] if span.parent_id in wrapped else span.parent_id
        if span.parent_id in wrapped or (
            span.parent_id and span.kind not in ENTRIES and conventions.named_as_retry(span)
        ):
            wrapped.add(span.span_id)
    return scopes


def _fold(attempts: list[CallSpans]) -> list[Call]:
    """`attempts` are in order of their start. Each takes up the call that has waited longest since it failed."""
    answered_ns = sorted(each.span.end_ns for each in attempts if conventions.outcome(each.span) == "completed")
    calls: list[Call] = []
    failed: list[tuple[int, int]] = []
    for attempt in attempts:
        while failed and failed[0][0] <= attempt.span.start_ns:
            _, index = heapq.heappop(failed)
            if _follows(attempt, calls[index][-1], answered_ns):
                break
        else:
            index = len(calls)
            calls.append([])
        calls[index].append(attempt)
        if conventions.outcome(attempt.span) != "completed":
            heapq.heappush(failed, (attempt.span.end_ns, index))
    return calls


def _follows(attempt: CallSpans, failure: CallSpans, answered_ns: list[int]) -> bool:
    """Once a parallel call has answered, the next may be a new step; only an error sent again is then a retry."""
    if bisect_right(answered_ns, attempt.span.start_ns) == bisect_right(answered_ns, failure.span.start_ns):
        return True
    same_model = conventions.text("model", *attempt.layers) == conventions.text("model", *failure.layers)
    return same_model and conventions.outcome(failure.span) == "failed"


def request_of(call: Call, tree: Tree) -> Request:
    """As the application saw it."""
    last = call[-1]
    span, sent = last.span, last.sends[-1]
    told = (*last.layers, sent)
    row = Request(
        id=conventions.text("response_id", *reversed(last.layers)) or last.layers[-1].span_id,
        start_ns=call[0].span.start_ns,
        end_ns=span.end_ns,
        outcome=conventions.outcome(span),
        observer="client",
        sources=["app"],
        replica=conventions.address(*reversed(last.layers), sent) or conventions.text("provider", *told),
        model=conventions.text("model", *reversed(last.layers)),
        trace_id=span.trace_id,
        parent_span_id=span.parent_id,
        span_ids=[each.span_id for attempt in call for each in tree.below(attempt.span)],
        http_status=conventions.whole("http_status", *told),
        request_bytes=conventions.whole("request_bytes", *told),
        prompt_tokens=conventions.whole("prompt_tokens", *told),
        output_tokens=conventions.whole("output_tokens", *told),
        cached_tokens=conventions.whole("cached_tokens", *told),
        max_tokens=conventions.whole("max_tokens", *told),
    )
    if row.outcome == "completed":
        row.finish_reason = conventions.finish_reason(*told)
    else:
        row.finish_reason = conventions.text("error", *told) or "error"
    if row.cached_tokens and row.prompt_tokens is not None and row.cached_tokens > row.prompt_tokens:
        row.prompt_tokens += row.cached_tokens  # Anthropic's count leaves the cached ones out.
    _note_attempts(row, call)
    row.first_chunk_ns = _first_chunk_ns(last, row.attempt_ns or row.start_ns)
    return row


def _note_attempts(row: Request, call: Call) -> None:
    sends = [(attempt, span) for attempt in call for span in attempt.sends]
    if len(sends) == 1:
        return
    (before, failed), last = sends[-2], call[-1]
    began_ns = last.sends[-1].start_ns if len(last.sends) > 1 else last.span.start_ns
    row.attempts, row.attempt_ns = len(sends), min(max(began_ns, last.span.start_ns), row.end_ns)
    told = (failed, *reversed(before.layers))
    address, model = conventions.address(*told), conventions.text("model", *told)
    only_the_model_changed = address == row.replica and model not in ("", row.model)
    row.failed_upstream = model if only_the_model_changed else address or model or conventions.text("provider", *told)


def _first_chunk_ns(attempt: CallSpans, since_ns: int) -> int | None:
    """Another service's spans are on another clock, and the user did not see what they saw."""
    times = [conventions.first_chunk_ns(span) for span in attempt.layers if span.service == attempt.span.service]
    return next((t_ns for t_ns in times if t_ns is not None and since_ns <= t_ns <= attempt.span.end_ns), None)
