"""Decodes OTLP's JSON, and what stock protobuf printers make of it: base64 ids, enum names and snake_case."""

import base64
import json
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from laggard.sources.otlp.export import (
    OWN_SCOPE,
    RESOURCE_KEYS,
    STATUS_ERROR,
    BadExport,
    BadSpan,
    Export,
    ExportTooLarge,
    Sender,
    Wanted,
    checked_span,
    sender_of,
    storable,
)
from laggard.sources.spans import Kind, Span, Value

MAX_VALUES = 2_000_000  # Parsed, each takes up to 200 bytes, however few it took to send.
_ENUMS = {f"SPAN_KIND_{kind.name}": kind.value for kind in Kind} | {"STATUS_CODE_ERROR": STATUS_ERROR}


class _Misshapen(ValueError):
    """A field holds the wrong type."""


def decode_json(body: bytes, wanted: Wanted, most_spans: int) -> Export:
    if sum(map(body.count, b"{[,")) > MAX_VALUES:
        raise ExportTooLarge(f"the export has over {MAX_VALUES:,} JSON values; send smaller batches")
    try:
        document = json.loads(body or b"{}")
    except RecursionError:
        raise BadExport("the JSON is nested too deeply to be an export; send an ExportTraceServiceRequest") from None
    except ValueError as error:
        raise BadExport(f"not JSON ({error}); check the body, its Content-Type and its Content-Encoding") from None
    return read_json(document, wanted, most_spans)


def read_json(document: Any, wanted: Wanted, most_spans: int | None = None) -> Export:
    export = Export()
    try:
        for count, (sender, span) in enumerate(_spans(document), 1):
            if most_spans is not None and count > most_spans:
                raise ExportTooLarge(f"the export has over {most_spans:,} spans; send smaller batches")
            try:
                export.spans.append(_span(span, sender, wanted))
            except (BadSpan, _Misshapen) as error:
                export.rejected[str(error)] += 1
    except _Misshapen as error:
        raise BadExport(f"not an OTLP trace export ({error}); send an ExportTraceServiceRequest") from None
    return export


def _spans(document: Any) -> Iterator[tuple[Sender, Any]]:
    for group in _field(document, "resourceSpans", list):
        sender = sender_of(_attributes(_field(group, "resource", dict), RESOURCE_KEYS))
        # The second name is that of OTLP before 0.15.
        for scope in _field(group, "scopeSpans", list) or _field(group, "instrumentationLibrarySpans", list):
            if _field(_field(scope, "scope", dict), "name", str) != OWN_SCOPE:
                yield from ((sender, span) for span in _field(scope, "spans", list))


def _span(span: Any, sender: Sender, wanted: Wanted) -> Span:
    events = ((_field(event, "name", str), event) for event in _field(span, "events", list))
    return checked_span(
        trace_id=_id(span, "traceId"),
        span_id=_id(span, "spanId"),
        parent_id=_id(span, "parentSpanId"),
        name=_field(span, "name", str),
        start_ns=_integer(_get(span, "startTimeUnixNano")) or 0,
        end_ns=_integer(_get(span, "endTimeUnixNano")) or 0,
        kind=_enum(_get(span, "kind")),
        status=_enum(_get(_field(span, "status", dict), "code")),
        sender=sender,
        attributes=_attributes(span, wanted.attributes),
        events=[(name, _integer(_get(event, "timeUnixNano")) or 0) for name, event in events if name in wanted.events],
    )


def _attributes(owner: Any, keys: frozenset[str]) -> dict[str, Value]:
    pairs = ((_field(pair, "key", str), pair) for pair in _field(owner, "attributes", list))
    return storable((key, _scalar(_field(pair, "value", dict))) for key, pair in pairs if key in keys)


def _scalar(value: Any) -> Value | None:
    """Of an array, the first element."""
    if elements := _field(_field(value, "arrayValue", dict), "values", list):
        value = elements[0]
    if isinstance(plain := _get(value, "stringValue"), str) or isinstance(plain := _get(value, "boolValue"), bool):
        return plain
    whole = _integer(_get(value, "intValue"))
    return _real(_get(value, "doubleValue")) if whole is None else whole


def _id(span: Any, name: str) -> bytes:
    text = _field(span, name, str)
    try:
        # Ids of 8 and 16 bytes always need padding in base64.
        return base64.b64decode(text, altchars=b"-_", validate=True) if text.endswith("=") else bytes.fromhex(text)
    except ValueError:
        raise BadSpan(f"its {name} is not hex") from None


def _enum(value: Any) -> int:
    return _ENUMS[value] if isinstance(value, str) and value in _ENUMS else _integer(value) or 0


def _integer(value: Any) -> int | None:
    try:
        return None if value is None or isinstance(value, bool) else int(value)
    except (TypeError, ValueError, OverflowError):
        real = _real(value)  # Such as "1.7e18".
        return int(real) if real is not None and real.is_integer() else None


def _real(value: Any) -> float | None:
    try:
        return None if value is None or isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def _field(message: Any, name: str, kind: type) -> Any:
    """An absent field is an empty one."""
    value = _get(message, name)
    if value is not None and not isinstance(value, kind):
        raise _Misshapen(f"{name} holds the wrong JSON type")
    return kind() if value is None else value


def _get(message: Any, name: str) -> Any:
    if not isinstance(message, dict):
        raise _Misshapen(f"what should hold {name} is not a JSON object")
    return message[name] if name in message else message.get(_snake_case(name))


@cache
def _snake_case(name: str) -> str:
    return re.sub("(?=[A-Z])", "_", name).lower()
