"""Spans as engines send them, with times in milliseconds from `T0`."""

import base64
import itertools
import json

from google.protobuf import json_format
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from laggard.sources.spans import Kind, Span

T0 = 1_800_000_000 * 10**9
TRACE = "5b8efff798038103d269b633813fc60c"
CALLER = "00000000000000a1"
_ids = itertools.count(0xAB << 56)


def at(ms):
    return T0 + round(ms * 1e6)


def span(name, start_ms, end_ms, parent=None, attributes=(), events=(), **fields):
    parent_id = parent.span_id if isinstance(parent, Span) else parent or ""
    made = Span(TRACE, f"{next(_ids):016x}", parent_id, name, at(start_ms), at(end_ms), **fields)
    made.attributes, made.events = dict(attributes), {event: at(ms) for event, ms in dict(events).items()}
    return made


def latencies(**ms):
    names = {"ttft": "time_to_first_token", "e2e": "e2e", "queue": "time_in_queue"}
    names |= {phase: f"time_in_model_{phase}" for phase in ("prefill", "decode", "inference")}
    return {f"gen_ai.latency.{names[name]}": value / 1000 for name, value in ms.items() if value is not None}


def usage(request_id, prompt=30, output=8):
    tokens = {"gen_ai.usage.prompt_tokens": prompt, "gen_ai.usage.completion_tokens": output}
    return {"gen_ai.request.id": request_id, **tokens}


def vllm_span(request_id="cmpl-a-0", parent=CALLER, output=8, **ms):
    figures = latencies(**{"ttft": 130, "e2e": 1000, "queue": 20, "prefill": 100, "decode": 868, **ms})
    return span("llm_request", 0, 1000.5, parent, usage(request_id, output=output) | figures, kind=Kind.SERVER)


def pairs(attributes):
    kinds = {str: "stringValue", int: "intValue", float: "doubleValue", bool: "boolValue"}

    def value(plain):
        if isinstance(plain, list):
            return {"arrayValue": {"values": [value(element) for element in plain]}}
        return {kinds[type(plain)]: str(plain) if type(plain) is int else plain}

    return [{"key": key, "value": value(plain)} for key, plain in attributes.items()]


def json_span(made, **changes):
    return {
        "traceId": made.trace_id,
        "spanId": made.span_id,
        "parentSpanId": made.parent_id,
        "name": made.name,
        "kind": int(made.kind),
        "startTimeUnixNano": str(made.start_ns),
        "endTimeUnixNano": str(made.end_ns),
        "status": {"code": 2} if made.failed else {},
        "attributes": pairs(made.attributes),
        "events": [{"name": name, "timeUnixNano": str(t_ns)} for name, t_ns in made.events.items()],
        **changes,
    }


def export(*spans, resource=(), scope="engine"):
    """OTLP JSON, of spans or of what `json_span` gives."""
    listed = [json_span(each) if isinstance(each, Span) else each for each in spans]
    scopes = [{"scope": {"name": scope}, "spans": listed}]
    return {"resourceSpans": [{"resource": {"attributes": pairs(dict(resource))}, "scopeSpans": scopes}]}


def as_json(document):
    return json.dumps(document).encode()


def as_message(document):
    def with_base64_ids(fields):
        ids = {key: bytes.fromhex(value) for key, value in fields.items() if key.endswith("Id")}
        return fields | {key: base64.b64encode(value).decode() for key, value in ids.items()}

    converted = json.loads(json.dumps(document), object_hook=with_base64_ids)
    return json_format.ParseDict(converted, ExportTraceServiceRequest())


def as_protobuf(document):
    return as_message(document).SerializeToString()
