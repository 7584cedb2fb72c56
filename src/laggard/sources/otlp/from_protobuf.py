"""Decodes OTLP's protobuf.

Parsed whole, 64 MiB of empty spans would take gigabytes. So the envelope is walked here, and the library is given
one span at a time.
"""

from collections.abc import Iterator, Sequence

from google.protobuf.message import DecodeError
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, InstrumentationScope, KeyValue
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1 import trace_pb2

from laggard.sources.otlp import export
from laggard.sources.otlp.export import BadExport, BadSpan, Export, ExportTooLarge, Sender
from laggard.sources.spans import Span, Value

MAX_SPAN_BYTES = 8 << 20
MAX_ENTRIES = 2_000_000  # Attributes, events and links, in one export.
MAX_ENVELOPE_READS = 250_000  # Each resource, scope and span takes a few.
_HEADER, _CHILDREN = 1, 2  # Field numbers: a resource and its scopes, or a scope and its spans.
_RESOURCE_SPANS = 1
_VARINT, _DELIMITED = 0, 2  # Wire types.
_FIXED_BYTES = {1: 8, 5: 4}
_SCALARS = ("string_value", "bool_value", "int_value", "double_value")


def decode_protobuf(body: bytes, most_spans: int) -> Export:
    decoder = _Decoder()
    try:
        return export.collect(decoder.spans(memoryview(body)), decoder.span, most_spans)
    except DecodeError:
        raise BadExport(
            "not an OTLP trace export in protobuf, or cut off; check its Content-Type and Content-Encoding"
        ) from None


class _Decoder:
    def __init__(self) -> None:
        self._entries = self._reads = 0

    def spans(self, body: memoryview) -> Iterator[tuple[Sender, memoryview]]:
        for group in self._messages(body, _RESOURCE_SPANS):
            resource = Resource.FromString(self._header(group))
            sender = export.sender_of(self._attributes(resource.attributes, export.RESOURCE_KEYS))
            for scope in self._messages(group, _CHILDREN):
                if InstrumentationScope.FromString(self._header(scope)).name != export.OWN_SCOPE:
                    yield from ((sender, span) for span in self._messages(scope, _CHILDREN))

    def span(self, data: memoryview) -> Span:
        if len(data) > MAX_SPAN_BYTES:
            raise BadSpan(f"it is over {MAX_SPAN_BYTES >> 20} MiB")
        try:
            span = trace_pb2.Span.FromString(bytes(data))
        except DecodeError:
            raise BadSpan("it is not valid protobuf, or is nested too deeply") from None
        self._count(len(span.events) + len(span.links))
        events = [(event.name, event.time_unix_nano) for event in span.events if event.name in export.EVENTS]
        return Span(
            trace_id=span.trace_id.hex(),
            span_id=span.span_id.hex(),
            parent_id=span.parent_span_id.hex(),
            name=span.name,
            start_ns=span.start_time_unix_nano,
            end_ns=span.end_time_unix_nano,
            kind=export.kind_of(span.kind),
            failed=span.status.code == trace_pb2.Status.STATUS_CODE_ERROR,
            attributes=self._attributes(span.attributes, export.ATTRIBUTES),
            events=export.first_times(events),
        )

    def _attributes(self, pairs: Sequence[KeyValue], keys: frozenset[str]) -> dict[str, Value]:
        self._count(len(pairs))
        return export.storable((pair.key, _scalar(pair.value)) for pair in pairs if pair.key in keys)

    def _header(self, message: memoryview) -> bytes:
        header = b"".join(self._messages(message, _HEADER))
        if len(header) > MAX_SPAN_BYTES:
            raise ExportTooLarge(f"a resource or scope is over {MAX_SPAN_BYTES >> 20} MiB; give it fewer attributes")
        return header

    def _messages(self, message: memoryview, number: int) -> Iterator[memoryview]:
        """The bytes of each field with this number."""
        at = 0
        while at < len(message):
            self._reads += 1
            if self._reads > MAX_ENVELOPE_READS:
                raise ExportTooLarge("the export has too many resources, scopes and spans; send smaller batches")
            tag, at = _varint(message, at)
            field, wire_type = divmod(tag, 8)
            if field == 0 or wire_type not in (_VARINT, _DELIMITED, *_FIXED_BYTES):
                raise DecodeError
            size, at = (_FIXED_BYTES[wire_type], at) if wire_type in _FIXED_BYTES else _varint(message, at)
            if wire_type == _VARINT:
                continue
            if (at := at + size) > len(message):
                raise DecodeError
            if (field, wire_type) == (number, _DELIMITED):
                yield message[at - size : at]

    def _count(self, entries: int) -> None:
        self._entries += entries
        if self._entries > MAX_ENTRIES:
            raise ExportTooLarge(f"the export has over {MAX_ENTRIES:,} attributes and events; send smaller batches")


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """The number, and where it ends."""
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise DecodeError


def _scalar(value: AnyValue) -> Value | None:
    """Of an array, the first element."""
    if value.array_value.values:
        value = value.array_value.values[0]
    kind = value.WhichOneof("value") or ""
    return getattr(value, kind) if kind in _SCALARS else None
