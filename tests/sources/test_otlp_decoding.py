import contextlib
import json

import pytest
from google.protobuf import json_format
from hypothesis import given
from hypothesis import strategies as st

from laggard.records.rows import MAX_LABEL_CHARS
from laggard.sources.otlp import from_json, from_protobuf
from laggard.sources.otlp.export import BadExport, ExportTooLarge, sender_of
from tests.support.spans import T0, TRACE, as_json, as_message, as_protobuf, at, export, json_span, span, vllm_span

GOOD = vllm_span()


def via_json(document):
    return from_json.decode_json(document if isinstance(document, bytes) else as_json(document), 100)


def via_protobuf(document):
    body = document if isinstance(document, bytes) else as_protobuf(document)
    return from_protobuf.decode_protobuf(body, 100)


both = pytest.mark.parametrize("decode", [via_json, via_protobuf])


@both
def test_spans_come_out_as_they_were_sent(decode):
    spans = [GOOD, span("compute", 1, 2, GOOD, {"decode_ct": 0}, {"COMPUTE_START": 1}, failed=True)]
    decoded = decode(export(*spans))
    assert (decoded.spans, decoded.rejected) == (spans, {})


@both
def test_only_known_scalars_are_kept(decode):
    attributes = {
        "gen_ai.prompt": "a secret",
        "gen_ai.input.messages": ["a secret"],
        "gen_ai.response.finish_reasons": ["length", "stop"],
        "gen_ai.request.model": "m" * 1000,
        "gen_ai.request.id": [["a secret"]],
    }
    sent = json_span(span("n" * 1000, 0, 1, None, attributes, {"a secret": 0}), status={"message": "a secret"})
    sent["attributes"].append({"key": "gen_ai.latency.e2e", "value": {"doubleValue": "NaN"}})
    (kept,) = decode(export(sent)).spans
    assert kept.attributes == {
        "gen_ai.response.finish_reasons": "length",
        "gen_ai.request.model": "m" * MAX_LABEL_CHARS,
    }
    assert len(kept.name) == MAX_LABEL_CHARS
    assert "secret" not in repr(kept)


@both
def test_an_event_counts_when_it_first_happened(decode):
    events = [{"name": "HTTP_SEND_START", "timeUnixNano": str(t_ns)} for t_ns in (at(5), 0, at(3), at(4))]
    assert decode(export(json_span(GOOD, events=events))).spans[0].events == {"HTTP_SEND_START": at(3)}


@both
def test_laggards_own_exports_are_accepted_and_ignored(decode):
    decoded = decode(export(GOOD, scope="laggard"))
    assert (decoded.spans, decoded.rejected) == ([], {})


@both
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"traceId": "00" * 16}, "trace id"),
        ({"traceId": "ab"}, "trace id"),
        ({"spanId": ""}, "span id"),
        ({"parentSpanId": "abcd"}, "parent"),
        ({"startTimeUnixNano": "0"}, "missing"),
        ({"startTimeUnixNano": str(T0 // 10**6), "endTimeUnixNano": str(T0 // 10**6 + 5)}, "nanoseconds"),
        ({"endTimeUnixNano": str(2**64 - 1)}, "century"),
        ({"endTimeUnixNano": str(T0 - 1)}, "before it starts"),
        ({"endTimeUnixNano": str(T0 + 10**16)}, "30 days"),
    ],
)
def test_an_invalid_span_is_rejected_alone(decode, fault, reason):
    decoded = decode(export(json_span(GOOD, **fault), GOOD))
    assert decoded.spans == [GOOD]
    [why] = decoded.rejected.elements()
    assert reason in why


@pytest.mark.parametrize("bad", [7, json_span(GOOD, traceId="zz" * 16), json_span(GOOD, attributes={"a": 1})])
def test_a_misshapen_json_span_is_rejected_alone(bad):
    decoded = via_json(export(bad, GOOD))
    assert (decoded.spans, decoded.rejected.total()) == ([GOOD], 1)


def test_every_spelling_of_json_reads_the_same():
    failed = vllm_span()
    failed.failed = True
    loose = json_span(failed, traceId=TRACE.upper(), startTimeUnixNano=T0, newField={"a": 1}, events=None)
    message = as_message(export(failed))
    stock = [json_format.MessageToDict(message, preserving_proto_field_name=snake) for snake in (False, True)]
    assert [via_json(document).spans for document in (export(loose), *stock)] == [[failed]] * 3


def test_null_stands_for_any_field_and_a_time_may_be_a_float():
    sent = json_span(
        GOOD, attributes=None, status=None, kind=None, startTimeUnixNano=1.79e18, endTimeUnixNano="1.79e18"
    )
    (span,) = via_json(export(sent)).spans
    assert (span.start_ns, span.end_ns, span.attributes) == (179 * 10**16, 179 * 10**16, {})


def test_half_a_surrogate_pair_can_be_stored():
    assert via_json(export(json_span(GOOD, name="a\ud800"))).spans[0].name.encode() == b"a?"


@pytest.mark.parametrize(
    ("resource", "replica"),
    [
        ({"k8s.pod.name": "pod", "host.name": "node", "service.name": "vllm"}, "pod"),
        ({"host.name": "node", "service.instance.id": "7"}, "node"),
        ({"service.name": "vllm", "service.instance.id": "b0896b16-7cc6-4691-b99b-ca4e6b73435d"}, "vllm-b0896b16"),
        ({"service.name": "vllm", "service.instance.id": "replica-number-2"}, "vllm-replica-number-2"),
        ({"service.name": "unknown_service:python", "service.instance.id": "7"}, "instance-7"),
        ({"service.name": "vllm"}, "vllm"),
        ({}, ""),
    ],
)
def test_a_replica_is_named_by_the_best_that_its_resource_has(resource, replica):
    assert sender_of(resource).replica == replica
    assert {decode(export(GOOD, resource=resource)).spans[0].replica for decode in (via_json, via_protobuf)} == {
        replica
    }


@pytest.mark.parametrize(
    ("decode", "body", "reason"),
    [
        (via_json, b"{", "not JSON"),
        (via_json, b"[]", "not an OTLP trace export"),
        (via_json, b'{"resourceSpans": 3}', "resource_spans"),
        (via_json, b"[" * 100_000, "nested too deeply"),
        (via_protobuf, as_protobuf(export(GOOD))[:-5], "cut off"),
        (via_protobuf, as_json(export(GOOD)), "Content-Type"),
    ],
    ids=range(6),
)
def test_an_unreadable_export_names_its_fault(decode, body, reason):
    with pytest.raises(BadExport, match=reason):
        decode(body)


@both
def test_too_many_spans_are_refused_whole(decode):
    assert decode(export(*[{}] * 100)).rejected.total() == 100
    with pytest.raises(ExportTooLarge, match="over 100 spans"):
        decode(export(*[{}] * 101))


@both
def test_too_many_values_are_refused_whole(decode, monkeypatch):
    monkeypatch.setattr(from_json, "MAX_VALUES", 1000)
    monkeypatch.setattr(from_protobuf, "MAX_ENTRIES", 1000)
    with pytest.raises(ExportTooLarge, match="smaller batches"):
        decode(export(json_span(GOOD, attributes=[{}] * 1001)))


def test_a_flood_of_empty_resources_is_refused(monkeypatch):
    monkeypatch.setattr(from_protobuf, "MAX_ENVELOPE_READS", 1000)
    with pytest.raises(ExportTooLarge, match="too many resources"):
        via_protobuf({"resourceSpans": [{}] * 1001})


def test_a_deeply_nested_attribute_spoils_only_its_span():
    message = as_message(export(GOOD, GOOD))
    value = message.resource_spans[0].scope_spans[0].spans[0].attributes[0].value
    for _ in range(200):
        value = value.array_value.values.add()
    decoded = via_protobuf(message.SerializeToString())
    assert (decoded.spans, decoded.rejected.total()) == ([GOOD], 1)


@both
@given(st.data())
def test_damaged_bytes_raise_only_bad_export(decode, data):
    body = bytearray((as_json if decode is via_json else as_protobuf)(export(GOOD, resource={"host.name": "a"})))
    for position, byte in data.draw(
        st.lists(st.tuples(st.integers(0, len(body) - 1), st.integers(0, 255)), max_size=3)
    ):
        body[position] = byte
    with contextlib.suppress(BadExport):
        decode(bytes(body))


@given(
    st.sampled_from([*json_span(GOOD), "stringValue", "intValue", "doubleValue", "value", "key"]),
    st.recursive(st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4), st.lists, max_leaves=3),
)
def test_any_value_in_any_field_of_a_span_spoils_at_most_that_span(key, value):
    sent = json.loads(json.dumps(json_span(GOOD)), object_hook=lambda d: d | {key: value} if key in d else d)
    decoded = via_json(export(sent, GOOD))
    assert (decoded.spans[-1], len(decoded.spans) + decoded.rejected.total()) == (GOOD, 2)
