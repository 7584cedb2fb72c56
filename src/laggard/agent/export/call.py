"""One call on its way to a tracing system: what is known of it, and that as span attributes."""

import time
from dataclasses import replace
from typing import Any

from laggard.records import Json, latency
from laggard.records.rows import Request
from laggard.records.verdicts import Charge, culprit_name

OWN_WORK = "own_work"
_JOINED = (
    *("start_ns", "end_ns", "outcome", "model", "replica", "route", "tenant", "finish_reason", "http_status"),
    *("prompt_tokens", "output_tokens", "cached_tokens", "preemptions"),
)
_OPERATIONS = {
    "/chat/completions": "chat",
    "/responses": "chat",
    "/messages": "chat",
    "/completions": "text_completion",
    "/embeddings": "embeddings",
}


class ExportedCall:
    request: Request
    spans: list[latency.Span]

    def __init__(self, request: Request, reason: str) -> None:
        self.reason = reason
        self.verdict: Json | None = None
        self.held_at_s = self.asked_at_s = time.monotonic()
        self._joined = False
        self._describe(request)

    def add_witness(self, other: Request) -> None:
        """Until the collector has joined the two, the recorder's row is the better one: it has the phases."""
        if not self._joined and "recorder" in other.sources:
            self._describe(other)

    def learn(self, answer: Json) -> None:
        """Takes the collector's answer about this id, unless it is about another use of that id."""
        start_ns, end_ns = answer["start_ns"], answer["end_ns"]
        if answer["outcome"] == "running" or start_ns > self.request.end_ns or end_ns < self.request.start_ns:
            return
        self.request = replace(self.request, **{name: answer[name] for name in _JOINED if answer[name] is not None})
        self.spans = [_span(described, start_ns) for described in answer["spans"]]
        self._latency_ms, self.verdict, self._joined = answer["latency_ms"], answer["verdict"], True

    def attributes(self) -> dict[str, Any]:
        request, ttft_ms = self.request, self._latency_ms["ttft"]
        operation = next((name for path, name in _OPERATIONS.items() if request.route.endswith(path)), None)
        known = {
            "gen_ai.operation.name": operation,
            "gen_ai.request.model": request.model,
            "gen_ai.request.max_tokens": request.max_tokens,
            "gen_ai.response.id": request.id,
            "gen_ai.response.finish_reasons": request.finish_reason and [request.finish_reason],
            "gen_ai.response.time_to_first_chunk": None if ttft_ms is None else ttft_ms / 1000,
            "gen_ai.usage.input_tokens": request.prompt_tokens,
            "gen_ai.usage.output_tokens": request.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": request.cached_tokens,
            "http.response.status_code": request.http_status,
            "laggard.outcome": request.outcome,
            "laggard.kept_as": self.reason,
            "laggard.replica": request.replica,
            "laggard.route": request.route,
            "laggard.tenant": request.tenant,
            "laggard.preemptions": request.preemptions,
            "laggard.max_gap_ms": self._latency_ms["max_gap"],
            **{f"laggard.label.{name}": value for name, value in request.labels.items()},
            **(_of_verdict(self.verdict) if self.verdict else {}),
        }
        return {name: value for name, value in known.items() if value not in (None, "")}

    def _describe(self, request: Request) -> None:
        self.request, self.spans = replace(request, gap_bins=[], gap_counts=[]), latency.spans(request)
        self._latency_ms = latency.measure(request)


def _span(described: Json, origin_ns: int) -> latency.Span:
    start_ns = origin_ns + round(described["start_ms"] * 1e6)
    return latency.Span(described["phase"], start_ns, start_ns + round(described["ms"] * 1e6))


def _of_verdict(verdict: Json) -> dict[str, Any]:
    charges: list[Charge] = verdict["causes"]
    known = {"laggard.story": verdict["story"], "laggard.own_ms": verdict["own_ms"], "laggard.main_cause": OWN_WORK}
    known |= {f"laggard.cause.{charge['cause']}_ms": charge["ms"] for charge in charges}
    if charges and (main := charges[0])["ms"] > verdict["own_ms"]:
        known |= {"laggard.main_cause": main["cause"], "laggard.basis": main.get("basis")}
        if culprits := main.get("culprits"):
            known |= {"laggard.culprit": culprit_name(culprits[0]), "laggard.culprit_tenant": culprits[0].get("tenant")}
    return known
