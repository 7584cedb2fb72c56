"""What both encodings of an OTLP export become: the spans that are valid, cut down to what Laggard reads."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from laggard.errors import LaggardError
from laggard.records.redaction import MAX_CLEANED_CHARS, clean_address, clean_id, clean_name, error_name
from laggard.records.rows import MAX_LABEL_CHARS
from laggard.runtime.codec import MAX_REQUEST_NS
from laggard.runtime.config.flow_rules import FlowRules
from laggard.sources.app import reading as app
from laggard.sources.engines.table import ENGINES
from laggard.sources.spans import Kind, Span, Value

OWN_SCOPE = "laggard"  # Laggard's own exports, which a user's pipeline may send back.
STATUS_ERROR = 2
RESOURCE_KEYS = frozenset({"service.name", "service.instance.id", "host.name", "k8s.pod.name"})
_YEARS_2000_TO_2100_NS = range(946_684_800 * 10**9, 4_102_444_800 * 10**9)
_KINDS = {kind.value: kind for kind in Kind}
# A span waits on disk before it becomes a row, so its texts are cleaned now, each as its field of that row will be.
_REDACTED = {
    **dict.fromkeys(("server.address", "net.peer.name", "http.route"), clean_address),
    **dict.fromkeys(("gen_ai.request.id", "gen_ai.response.id", "triton.request_id", "rid"), clean_id),
    "error.type": error_name,
}
_UUID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){4}[0-9a-f]{8}", re.IGNORECASE)


class BadExport(LaggardError):
    """Nothing in it can be read."""


class ExportTooLarge(BadExport):
    """It is over a stated limit."""


class BadSpan(ValueError):
    """Its reason quotes no value, so that like spans count together."""


@dataclass
class Export:
    spans: list[Span] = field(default_factory=list)
    rejected: Counter[str] = field(default_factory=Counter)  # By why.


class Wanted(NamedTuple):
    """The names to keep. All else is dropped unread, since it may be a prompt."""

    attributes: frozenset[str]
    events: frozenset[str]


class Sender(NamedTuple):
    service: str
    replica: str


def wanted_by(rules: FlowRules) -> Wanted:
    return Wanted(
        app.ATTRIBUTES.union(rules.attributes, *(engine.attributes for engine in ENGINES)),
        app.EVENTS.union(*(engine.events for engine in ENGINES)),
    )


def sender_of(resource: Mapping[str, Value]) -> Sender:
    service, instance = str(resource.get("service.name", "")), str(resource.get("service.instance.id", ""))
    if service.startswith("unknown_service"):  # What an SDK sends when given no name.
        service = ""
    if _UUID.fullmatch(instance):
        instance = instance[:8]
    if instance and not (service and instance.startswith(service)):
        instance = f"{service or 'instance'}-{instance}"
    return Sender(
        service, _label(str(resource.get("k8s.pod.name") or resource.get("host.name") or instance or service))
    )


def storable(attributes: Iterable[tuple[str, Value | None]]) -> dict[str, Value]:
    kept: dict[str, Value] = {}
    for key, value in attributes:
        if isinstance(value, str):
            kept[key] = _label(_REDACTED.get(key, clean_name)(value[:MAX_CLEANED_CHARS]))
        elif value is not None and abs(value) < 2**63:  # False for NaN too.
            kept[key] = value
    return kept


def checked_span(
    *,
    trace_id: bytes,
    span_id: bytes,
    parent_id: bytes,
    name: str,
    start_ns: int,
    end_ns: int,
    kind: int,
    status: int,
    sender: Sender,
    attributes: dict[str, Value],
    events: Iterable[tuple[str, int]],
) -> Span:
    if len(trace_id) != 16 or not any(trace_id):
        raise BadSpan("its trace id is not 16 bytes (32 hex digits), or is all zeros")
    if len(span_id) != 8 or not any(span_id):
        raise BadSpan("its span id is not 8 bytes (16 hex digits), or is all zeros")
    if len(parent_id) not in (0, 8):
        raise BadSpan("its parent's id is not 8 bytes (16 hex digits)")
    if start_ns not in _YEARS_2000_TO_2100_NS or end_ns not in _YEARS_2000_TO_2100_NS:
        raise BadSpan("its start or end is missing, or is not Unix nanoseconds in this century")
    if not 0 <= end_ns - start_ns <= MAX_REQUEST_NS:
        raise BadSpan("it ends before it starts" if end_ns < start_ns else "it lasts over 30 days")
    latest_first = sorted(events, key=lambda event: -event[1])
    return Span(
        trace_id.hex(),
        span_id.hex(),
        parent_id.hex() if any(parent_id) else "",
        _label(clean_address(name[:MAX_CLEANED_CHARS])),
        start_ns,
        end_ns,
        kind=_KINDS.get(kind, Kind.UNSPECIFIED),
        failed=status == STATUS_ERROR,
        service=sender.service,
        replica=sender.replica,
        attributes=attributes,
        events={event: t_ns for event, t_ns in latest_first if t_ns in _YEARS_2000_TO_2100_NS},
    )


def _label(text: str) -> str:
    """JSON can spell half of a surrogate pair, which the store cannot hold."""
    return text[:MAX_LABEL_CHARS].encode(errors="replace").decode()
