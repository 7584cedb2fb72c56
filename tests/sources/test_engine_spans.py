import pytest
from hypothesis import given
from hypothesis import strategies as st

from laggard.records.latency import measure
from laggard.runtime.config.flow_rules import FlowRules
from laggard.sources.otlp.from_json import read_json
from laggard.sources.spans import Kind
from laggard.sources.traces import is_whole, read_trace
from tests.support.spans import CALLER, TRACE, export, latencies, span, usage, vllm_span

RULES = FlowRules()


def rows(*spans):
    """By way of the decoder, which drops what an engine does not list."""
    return [r for r in read_trace(read_json(export(*spans)).spans, RULES).requests if r.sources == ["spans"]]


def row(*spans):
    (only,) = rows(*spans)
    return only


def figures(request, *names):
    measured = measure(request)
    return [measured[name] and round(measured[name], 3) for name in names]


def sglang_tree(role="", rid="4f1c2b9a77", parent=CALLER, steps=(300, 400, 990), ranks=1, **more):
    attributes = {"rid": rid, **usage(rid, output=4), **latencies(ttft=215, e2e=1000, prefill=205, inference=990)}
    attributes |= {"gen_ai.response.finish_reasons": '["length"]', "gen_ai.usage.cached_tokens": 16, **more}
    root = span(f"{role} Req {rid[:8]}", 0, 1000, parent, attributes)
    front = span("Tokenizer (host:a | pid:1)", 0, 10, root, {"thread_label": "Tokenizer"})
    spans = [root, front, span("tokenize", 0, 8, front)]
    for rank in range(ranks):
        thread = span(f"Scheduler [TP {rank}] (host:a | pid:2)", 10, 995, root, {"thread_label": "Scheduler"})
        stages = [("prefill_waiting", 12, 112), ("prefill_forward", 112, 212), ("decode_waiting", 212, 213)]
        stages = [("decode_waiting", 150, 180)] if role == "decode" else stages
        decode = span("decode_forward", 213, 990, thread)
        spans += [thread, decode, *(span(*stage, thread) for stage in stages)]
        spans += [span("decode_loop", end - 5, end, decode, {"decode_ct": n}) for n, end in enumerate(steps) if end]
    return spans


def triton_step(name, parent, queued, start, end):
    model = span(name, queued, end + 1, parent, {"triton.model_name": name}, {"QUEUE_START": queued}, kind=Kind.SERVER)
    events = {"COMPUTE_START": start, "COMPUTE_INPUT_END": start + 2, "COMPUTE_OUTPUT_START": end - 3}
    return [model, span("compute", start, end, model, events=events | {"COMPUTE_END": end}, kind=Kind.SERVER)]


def test_a_vllm_row_has_the_spans_own_figures():
    made = vllm_span()
    request = row(made)
    assert figures(request, "ttft", "e2e", "queue", "prefill", "decode") == [130, 1000, 20, 100, 868]
    assert figures(request, "frontend", "network", "max_gap") == [12, None, None]
    assert (request.trace_id, request.parent_span_id, request.span_ids) == (TRACE, CALLER, [made.span_id])
    assert (request.observer, request.prompt_tokens, request.output_tokens) == ("server", 30, 8)


def test_a_first_token_that_the_front_end_saw_late_shortens_no_phase():
    assert figures(row(vllm_span(ttft=400)), "ttft", "queue", "prefill", "decode") == [400, 20, 100, 868]


def test_old_vllm_counts_everything_from_arrival():
    request = row(vllm_span(prefill=None, decode=None))
    assert figures(request, "ttft", "queue", "prefill", "decode") == [130, 20, 110, 870]


@pytest.mark.parametrize(
    ("sequence", "call"),
    [
        ("cmpl-b9e4-0", "cmpl-b9e4"),
        ("cmpl-bench-584a-16-12", "cmpl-bench-584a-16"),
        ("1_cmpl-b9e4-0", "cmpl-b9e4"),
        ("embd-b9e4-3", "embd-b9e4"),
        ("chatcmpl-order-12", "chatcmpl-order-12"),
        ("0_chatcmpl-12", "chatcmpl-12"),
        ("cmpl-12", "cmpl-12"),
        ("resp_b9e4_0", "resp_b9e4"),
        ("decision-b9e4-2", "decision-b9e4"),
        ("2026_12_25", "2026_12_25"),
    ],
)
def test_a_vllm_row_has_the_id_of_the_response(sequence, call):
    request = row(vllm_span(sequence))
    assert (request.id, request.engine_ids) == (call, [sequence])


@pytest.mark.parametrize("wrong", [float("nan"), -1, float("inf"), 5000, 900])
def test_a_wrong_latency_measures_nothing(wrong):
    request = row(vllm_span(queue=wrong))
    assert figures(request, "queue", "ttft", "e2e") == [None, 130, 1000]


def test_a_renamed_vllm_span_is_still_read_as_one():
    made = vllm_span()
    made.name = "generate"
    assert row(made).id == "cmpl-a"


def test_an_embedding_has_no_first_token():
    request = row(vllm_span("embd-a-0", output=0, ttft=1000, prefill=900, decode=0))
    assert figures(request, "ttft", "prefill", "decode") == [None, 900, None]


@given(st.fixed_dictionaries(dict.fromkeys(["ttft", "e2e", "queue", "prefill", "decode"], st.floats(-10, 1100))))
def test_a_figure_is_the_spans_own_or_absent(ms):
    measured = measure(row(vllm_span(**ms)))
    for name in ("queue", "prefill", "decode"):
        assert measured[name] is None or measured[name] == pytest.approx(ms[name], abs=2.01)


def test_start_up_spans_are_no_requests():
    root = span("Overall Loading", 0, 9000, kind=Kind.INTERNAL)
    assert len(read_trace([root, span("Load weights", 1, 2000, root, kind=Kind.INTERNAL)], RULES)) == 0


def tensorrt_span(reason="stop", transfer_s=0.0, **ms):
    made = vllm_span(17, prefill=None, decode=None, **ms)
    made.attributes["gen_ai.response.finish_reasons"] = f'["{reason}"]'
    made.attributes["gen_ai.latency.kv_cache_transfer_time"] = transfer_s
    return made


def test_tensorrt_llm_requests_with_one_number_stay_apart():
    one, other = rows(tensorrt_span(), tensorrt_span("cancelled", ttft=-1000, queue=-1000))
    assert one.id != other.id
    assert one.labels == {}
    assert one.finish_reason == "stop"
    assert figures(one, "ttft", "queue", "prefill", "decode") == [130, 20, 110, 870]
    assert (other.outcome, figures(other, "ttft", "queue")) == ("cancelled", [None, None])


def test_tensorrt_llm_legs_are_labelled():
    legs = rows(tensorrt_span("not_finished", output=1), tensorrt_span(transfer_s=0.01))
    assert [(leg.leg, leg.outcome) for leg in legs] == [("prefill", "completed"), ("decode", "completed")]


@pytest.mark.parametrize("ranks", [1, 2])
def test_sglangs_queue_is_its_waiting_stage(ranks):
    spans = sglang_tree(ranks=ranks)
    request = row(*reversed(spans))
    assert figures(request, "ttft", "queue", "prefill", "decode", "max_gap") == [215, 100, 100, 778, 590]
    assert (request.id, request.finish_reason, request.cached_tokens) == ("4f1c2b9a77", "length", 16)
    assert (sum(request.gap_counts), len(request.span_ids)) == (3, 1)


def test_a_step_that_sglang_did_not_export_is_no_stall():
    assert row(*sglang_tree(steps=(300, None, 990))).max_gap_ns is None


def test_an_sglang_tree_is_whole_once_both_processes_have_sent():
    spans = sglang_tree()
    front, scheduler = spans[:3], spans[3:]
    for part in (front, scheduler, scheduler[1:]):
        assert not is_whole(part)
    assert is_whole(spans)
    assert len(read_trace(scheduler, RULES)) == 0
    assert figures(row(*front), "ttft", "queue", "prefill") == [215, None, None]


def test_sglang_legs_are_labelled_and_its_router_is_no_request():
    room = span("Bootstrap Room 0x2a", 0, 1000, CALLER, {"bootstrap_room": "0x2a"})
    legs = [made for role in ("prefill", "decode") for made in sglang_tree(role, role, room, bootstrap_room="0x2a")]
    prefill, decode = rows(room, span("router Req 1", 0, 1000, room, {"rid": "1"}), *legs)
    assert (prefill.leg, decode.leg) == ("prefill", "decode")
    assert (prefill.leg_key, decode.leg_key, decode.parent_span_id) == ("42", "42", CALLER)
    assert figures(prefill, "queue") + figures(decode, "queue") == [100, 30]


def test_sglang_aborts_are_no_completed_requests():
    assert row(*sglang_tree(**{"gen_ai.response.finish_reasons": '["abort"]'})).outcome == "cancelled"
    waiting = span(" Req a", 0, 50, None, {"rid": "a", **latencies(e2e=50, inference=45)})
    assert row(waiting).outcome == "cancelled"
    refusal = span("Scheduler", 5, 6, waiting, {"thread_label": "Scheduler", "status_code": 503}, failed=True)
    refused = row(waiting, refusal)
    assert (refused.outcome, refused.http_status) == ("failed", 503)


def test_sglangs_stand_in_for_several_samples_is_no_request():
    assert rows(span(" Req a", 0, 50, None, {"rid": "a", **latencies(e2e=50)})) == []


def test_triton_has_the_phases_of_a_model_without_tokens():
    caller = span("POST", 0, 110, None, {"http.request.body.size": 4096}, kind=Kind.CLIENT)
    root = span("InferRequest", 0, 100, caller, events={"HTTP_SEND_START": 96}, kind=Kind.SERVER)
    request = row(caller, root, *triton_step("resnet", root, 4, 44, 94))
    assert figures(request, "queue", "preprocess", "inference", "postprocess", "network") == [40, 2, 45, 3, 4]
    assert figures(request, "e2e", "ttft", "prefill") == [100, None, None]
    assert (request.model, request.request_bytes, request.output_tokens) == ("resnet", 4096, None)


def test_a_triton_ensemble_is_one_request_marked_by_its_longest_step():
    root = span("InferRequest", 0, 200)
    ensemble = span("pipeline", 1, 199, root, {"triton.model_name": "pipeline", "triton.request_id": "job-1"})
    times = {"resize": (2, 3, 20), "resnet": (21, 121, 171), "label": (172, 173, 190)}
    steps = [made for name, ms in times.items() for made in triton_step(name, ensemble, *ms)]
    request = row(*steps, ensemble, root)
    assert (request.id, request.model) == ("job-1", "pipeline")
    assert figures(request, "queue", "inference", "postprocess") == [100, 45, 22]
    for part in ([*steps, ensemble], [root]):
        assert not is_whole(part)
        assert rows(*part) == []


def test_tgi_gives_its_queue_and_no_first_token():
    times = {"validation_time": "350µs", "queue_time": "120.5ms", "inference_time": "1.2s", "time_per_token": "30ms"}
    request = row(span("generate", 0, 1400, None, times))
    assert (figures(request, "queue", "ttft", "decode"), request.output_tokens) == ([120.5, None, None], 40)


@pytest.mark.parametrize("names", [("prompt", "completion"), ("input", "output")])
def test_any_server_that_follows_the_conventions_is_read(names):
    attributes = {f"gen_ai.usage.{name}_tokens": tokens for name, tokens in zip(names, (30, 8), strict=True)}
    attributes |= {"gen_ai.request.model": "m", "gen_ai.response.id": "r", "gen_ai.response.time_to_first_chunk": 0.1}
    server = span("chat m", 0, 500, CALLER, attributes, kind=Kind.SERVER)
    request = row(server)
    assert (request.id, request.model, request.prompt_tokens, request.output_tokens) == ("r", "m", 30, 8)
    assert figures(request, "ttft", "e2e", "queue", "prefill", "decode") == [100, 500, None, None, None]
    assert row(server, vllm_span(parent=server)).id == "cmpl-a"


def test_a_failed_server_span_is_a_failed_request():
    attributes = {"gen_ai.operation.name": "chat", "error.type": "503"}
    assert row(span("chat", 0, 5, None, attributes, kind=Kind.SERVER)).outcome == "failed"


def test_a_trace_is_whole_without_its_caller_but_not_without_the_applications_root():
    root = span("POST /ask", -10, 1100, kind=Kind.SERVER)
    call = span("call", -5, 1050, root, kind=Kind.CLIENT)
    served = vllm_span(parent=call)
    assert is_whole([served])
    assert not is_whole([served, call])
    assert is_whole([served, call, root])


def test_ten_thousand_spans_in_a_chain_or_side_by_side():
    chain = [vllm_span()]
    for _ in range(5000):
        chain.append(span("step", 0, 1, chain[-1]))
    side_by_side = [vllm_span(f"cmpl-{n}-0") for n in range(5000)]
    assert len(read_trace(chain + side_by_side, RULES).requests) == 5001


@given(st.data())
def test_no_span_is_read_twice_however_a_trace_is_tangled(data):
    root = span("InferRequest", 0, 100)
    room = span("Bootstrap Room 0x1", 0, 9, None, {"bootstrap_room": "0x1"})
    pool = [vllm_span(), *sglang_tree(), root, *triton_step("m", root, 4, 44, 94), room, span("app", 0, 5)]
    spans = data.draw(st.lists(st.sampled_from(pool), max_size=20))
    for made in spans:
        made.parent_id = data.draw(st.sampled_from([made.parent_id, *(other.span_id for other in spans)]))
    is_whole(spans)
    used = [span_id for request in rows(*spans) for span_id in request.span_ids]
    assert len(used) == len(set(used))
