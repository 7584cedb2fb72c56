"""What both encodings of an OTLP export become: the spans that are valid, cut down to what Laggard reads."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from laggard.errors import LaggardError
from laggard.records.cleaning import MAX_CLEANED_CHARS, clean_address, clean_id, clean_name, error_name
from laggard.records.rows import MAX_LABEL_CHARS
from laggard.runtime.codec import fault_in_times
from laggard.runtime.config.flow_rules import PHASE_ATTRIBUTE
from laggard.sources.app import conventions
from laggard.sources.engines.table import ENGINES
from laggard.sources.spans import Kind, Span, Value

OWN_SCOPE = "laggard"  # Laggard's own exports, which a user's pipeline may send back.
# The names to keep. All else is dropped unread, since it may be a prompt.
RESOURCE_KEYS = frozenset({"service.name", "service.instance.id", "host.name", "k8s.pod.name"})
ATTRIBUTES = conventions.ATTRIBUTES.union([PHASE_ATTRIBUTE], *(engine.attributes for engine in ENGINES))
EVENTS = conventions.EVENTS.union(*(engine.events for engine in ENGINES))
_YEARS_2000_TO_2100_NS = range(946_684_800 * 10**9, 4_102_444_800 * 10**9)
_KINDS = {spelling: kind for kind in Kind for spelling in (str(kind.value), f"SPAN_KIND_{kind.name}")}
# A span waits on disk before it becomes a row, so its texts are cleaned now, each as its field of that row will be.
_REDACTED = {
    **dict.fromkeys(("server.address", "net.peer.name", "http.route"), clean_address),
    **dict.fromkeys(("gen_ai.request.id", "gen_ai.response.id", "triton.request_id", "rid"), clean_id),
    "error.type": error_name,
}
_UUID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){4}[0-9a-f]{8}", re.IGNORECASE)

_Encoded = TypeVar("_Encoded")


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


class Sender(NamedTuple):
    service: str
    replica: str


def sender_of(resource: Mapping[str, Value]) -> Sender:
    service, instance = str(resource.get("service.name", "")), str(resource.get("service.instance.id", ""))
    if service.startswith("unknown_service"):  # What an SDK sends when given no name.
        service = ""
    if _UUID.fullmatch(instance):
        instance = instance[:8]
    if instance and not (service and instance.startswith(service)):
        instance = f"{service or 'instance'}-{instance}"
    replica = resource.get("k8s.pod.name") or resource.get("host.name") or instance or service
    return Sender(service, _label(str(replica)))


def storable(attributes: Iterable[tuple[str, Value | None]]) -> dict[str, Value]:
    kept: dict[str, Value] = {}
    for key, value in attributes:
        if isinstance(value, str):
            kept[key] = _label(_REDACTED.get(key, clean_name)(value[:MAX_CLEANED_CHARS]))
        elif value is not None and abs(value) < 2**63:  # False for NaN too.
            kept[key] = value
    return kept


def kind_of(sent: int | str) -> Kind:
    return _KINDS.get(str(sent), Kind.UNSPECIFIED)


def first_times(events: Iterable[tuple[str, int]]) -> dict[str, int]:
    latest_first = sorted(events, key=lambda event: -event[1])
    return {name: t_ns for name, t_ns in latest_first if t_ns in _YEARS_2000_TO_2100_NS}


def collect(sent: Iterable[tuple[Sender, _Encoded]], decode: Callable[[_Encoded], Span], most: int | None) -> Export:
    """A bad span is rejected alone, but more than `most` spans are refused whole."""
    export = Export()
    for count, (sender, encoded) in enumerate(sent, 1):
        if most is not None and count > most:
            raise ExportTooLarge(f"the export has over {most:,} spans; send smaller batches")
        try:
            span = _checked(decode(encoded))
            span.service, span.replica = sender
            export.spans.append(span)
        except BadSpan as error:
            export.rejected[str(error)] += 1
    return export


def _checked(span: Span) -> Span:
    """It also cleans the name, and takes a parent of all zeros for none."""
    if len(span.trace_id) != 32 or not span.trace_id.strip("0"):
        raise BadSpan("its trace id is not 16 bytes (32 hex digits), or is all zeros")
    if len(span.span_id) != 16 or not span.span_id.strip("0"):
        raise BadSpan("its span id is not 8 bytes (16 hex digits), or is all zeros")
    if len(span.parent_id) not in (0, 16):
        raise BadSpan("its parent's id is not 8 bytes (16 hex digits)")
    if span.start_ns not in _YEARS_2000_TO_2100_NS or span.end_ns not in _YEARS_2000_TO_2100_NS:
        raise BadSpan("its start or end is missing, or is not Unix nanoseconds in this century")
    if why := fault_in_times(span.start_ns, span.end_ns):
        raise BadSpan(why)
    span.parent_id = span.parent_id if span.parent_id.strip("0") else ""
    span.name = _label(clean_address(span.name[:MAX_CLEANED_CHARS]))
    return span


def _label(text: str) -> str:
    """JSON can spell half of a surrogate pair, which the store cannot hold."""
    return text[:MAX_LABEL_CHARS].encode(errors="replace").decode()
