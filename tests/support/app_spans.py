"""An application's spans, with times in milliseconds."""

from laggard.records.rows import Request
from laggard.runtime.config.flow_rules import parse_flow_rules
from laggard.sources.app.conventions import ATTRIBUTES
from laggard.sources.spans import Kind, Span
from laggard.sources.traces import read_app

EPOCH_NS = 1_790_000_000 * 10**9


def at(ms):
    return EPOCH_NS + round(ms * 10**6)


def span(name, start, end, parent="root", attributes=None, **more):
    """Its name is its id too."""
    assert set(attributes or {}) <= {*ATTRIBUTES, "laggard.phase"}
    return Span("t", name, parent, name, at(start), at(end), attributes=attributes or {}, **more)


def root(end, **more):
    return span("root", 0, end, "", {"http.route": "/ask"}, kind=Kind.SERVER, **more)


def chat(name, start, end, parent="root", attributes=None, *, model="big", ttft=None, error=None, **more):
    said = {"gen_ai.operation.name": "chat", "gen_ai.request.model": model}
    said |= {"gen_ai.response.time_to_first_chunk": ttft / 1000} if ttft else {}
    said |= {"error.type": error} if error else {}
    return span(name, start, end, parent, said | (attributes or {}), kind=Kind.CLIENT, **more)


def http(name, start, end, parent, status=200, host="engine"):
    said = {"http.request.method": "POST", "http.response.status_code": status, "http.request.body.size": 900}
    sent = span(name, start, end, parent, said | {"server.address": host, "server.port": 8000}, kind=Kind.CLIENT)
    sent.name = "POST"
    return sent


def engine(parent, start, end, first=None):
    return Request("served", at(start), at(end), parent_span_id=parent, first_token_ns=first and at(first))


def read(*spans, served=(), closed=True, **rules):
    return read_app(list(spans), list(served), parse_flow_rules(rules), closed)
