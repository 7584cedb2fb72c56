"""Decodes OTLP's JSON, and what stock protobuf printers make of it: base64 ids, enum names and snake_case."""

import base64
import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, TypeVar

from msgspec import Struct, ValidationError, convert

from laggard.sources.otlp import export
from laggard.sources.otlp.export import BadExport, BadSpan, Export, ExportTooLarge, Sender
from laggard.sources.spans import Span, Value

MAX_VALUES = 2_000_000  # Parsed, each takes up to 200 bytes, however few it took to send.
_ERROR_CODES = (2, "2", "STATUS_CODE_ERROR")
_READ_LATER = ("spans", "attributes")  # Spans and values are converted one at a time, so a bad one spoils only itself.

_Shape = TypeVar("_Shape")


class _AnyValue(Struct):
    string_value: str | None = None
    bool_value: bool | None = None
    int_value: int | None = None
    double_value: float | None = None
    array_value: dict[str, list["_AnyValue"]] = {}


class _Attribute(Struct):
    key: str | None = None
    value: Any = None


class _Event(Struct):
    name: str = ""
    time_unix_nano: int | float = 0


class _Span(Struct):
    trace_id: str = ""
    span_id: str = ""
    parent_span_id: str = ""
    name: str = ""
    start_time_unix_nano: int | float = 0
    end_time_unix_nano: int | float = 0
    kind: int | str = 0
    status: dict[str, Any] = {}
    attributes: list[_Attribute] = []
    events: list[_Event] = []


class _ResourceOrScope(Struct, frozen=True):
    name: str = ""
    attributes: list[_Attribute] = []


class _ScopeSpans(Struct):
    scope: _ResourceOrScope = _ResourceOrScope()
    spans: list[Any] = []


class _ResourceSpans(Struct):
    resource: _ResourceOrScope = _ResourceOrScope()
    scope_spans: list[_ScopeSpans] = []
    instrumentation_library_spans: list[_ScopeSpans] = []  # Their name before OTLP 0.15.


class _Export(Struct):
    resource_spans: list[_ResourceSpans] = []


def decode_json(body: bytes, most_spans: int) -> Export:
    if sum(map(body.count, b"{[,")) > MAX_VALUES:
        raise ExportTooLarge(f"the export has over {MAX_VALUES:,} JSON values; send smaller batches")
    try:
        document = json.loads(body or b"{}")
    except RecursionError:
        raise BadExport("the JSON is nested too deeply to be an export; send an ExportTraceServiceRequest") from None
    except ValueError as error:
        raise BadExport(f"not JSON ({error}); check the body, its Content-Type and its Content-Encoding") from None
    return read_json(document, most_spans)


def read_json(document: Any, most_spans: int | None = None) -> Export:
    return export.collect(_spans(document), _span, most_spans)


def _spans(document: Any) -> Iterator[tuple[Sender, Any]]:
    try:
        groups = _converted(document, _Export).resource_spans
    except BadSpan as error:
        raise BadExport(f"not an OTLP trace export ({error}); send an ExportTraceServiceRequest") from None
    for group in groups:
        sender = export.sender_of(_attributes(group.resource.attributes, export.RESOURCE_KEYS))
        for scope in group.scope_spans or group.instrumentation_library_spans:
            if scope.scope.name != export.OWN_SCOPE:
                yield from ((sender, span) for span in scope.spans)


def _span(unread: Any) -> Span:
    span = _converted(unread, _Span)
    events = [(event.name, _whole(event.time_unix_nano)) for event in span.events if event.name in export.EVENTS]
    return Span(
        trace_id=_id(span.trace_id, "traceId"),
        span_id=_id(span.span_id, "spanId"),
        parent_id=_id(span.parent_span_id, "parentSpanId"),
        name=span.name,
        start_ns=_whole(span.start_time_unix_nano),
        end_ns=_whole(span.end_time_unix_nano),
        kind=export.kind_of(span.kind),
        failed=span.status.get("code") in _ERROR_CODES,
        attributes=_attributes(span.attributes, export.ATTRIBUTES),
        events=export.first_times(events),
    )


def _attributes(pairs: list[_Attribute], keys: frozenset[str]) -> dict[str, Value]:
    return export.storable((pair.key, _scalar(pair.value)) for pair in pairs if pair.key and pair.key in keys)


def _scalar(unread: Any) -> Value | None:
    """Of an array, the first element."""
    try:
        value = _converted(unread, _AnyValue)
    except BadSpan:
        return None
    if elements := value.array_value.get("values"):
        value = elements[0]
    scalars = value.string_value, value.bool_value, value.int_value, value.double_value
    return next((scalar for scalar in scalars if scalar is not None), None)


def _id(text: str, name: str) -> str:
    try:
        # Ids of 8 and 16 bytes always need padding in base64.
        raw = base64.b64decode(text, altchars=b"-_", validate=True) if text.endswith("=") else bytes.fromhex(text)
    except ValueError:
        raise BadSpan(f"its {name} is not hex") from None
    return raw.hex()


def _whole(t_ns: int | float) -> int:
    """Tools such as jq write a time like 1.7e18."""
    return int(t_ns) if abs(t_ns) < 2**64 else 0


def _converted(value: Any, shape: type[_Shape]) -> _Shape:
    try:
        return convert(_in_one_spelling(value), shape, strict=False)
    except ValidationError as error:
        where = re.sub(r"\[\d+\]", "", str(error))
        raise BadSpan(f"a field holds the wrong JSON type: {where}") from None
    except (UnicodeError, RecursionError):
        raise BadSpan("it is not valid Unicode, or is nested too deeply") from None


def _in_one_spelling(value: Any) -> Any:
    """Protobuf's JSON lets a key be in camelCase or snake_case, and null stand for a field that is absent."""
    if type(value) is list:
        return [_in_one_spelling(item) for item in value]
    if type(value) is not dict:
        return value
    return {
        _snake_case(key): item if key in _READ_LATER or type(item) is str else _in_one_spelling(item)
        for key, item in value.items()
        if item is not None and len(key) < 40  # No known key is longer, and keys are cached.
    }


@lru_cache(maxsize=256)
def _snake_case(name: str) -> str:
    return re.sub("(?=[A-Z])", "_", name).lower()
