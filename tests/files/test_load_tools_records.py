"""The results of AIPerf, guidellm and llmperf, which keep a record for each request."""

from laggard.records.rows import RUN, GpuSample
from tests.support.load_tools import (
    T_NS,
    T,
    aiperf_record,
    figures,
    guidellm_benchmark,
    guidellm_old_request,
    guidellm_request,
    llmperf_response,
    read,
    saved,
)


def test_aiperf_keeps_exact_times_and_honours_units(tmp_path):
    metrics = {"request_latency": {"value": 2, "unit": "sec"}, "usage_prompt_cache_read_tokens": {"value": 5}}
    unknown = aiperf_record({"request_latency": {"value": 2, "unit": "ticks"}})
    found = read(saved(tmp_path, aiperf_record(metrics, x_request_id="x"), unknown))
    [request] = found.requests
    assert (request.id, request.start_ns, request.cached_tokens, request.clock) == ("x", T_NS, 5, "epoch")
    assert figures(request) == (100, 30, 2000)
    assert found.file.first_skipped == {"a time has no known unit": "line 2"}


def test_aiperfs_times_may_have_become_floats(tmp_path):
    [request] = read(saved(tmp_path, aiperf_record(request_start_ns=T * 1e9))).requests
    assert (request.start_ns, figures(request)) == (T * 10**9, (100, 30, 150))


def test_aiperf_tells_warm_up_failures_and_cancels_apart(tmp_path):
    records = [
        aiperf_record(benchmark_phase="warmup"),
        aiperf_record(error={"code": 503, "type": "Service Unavailable", "message": "secret"}),
        aiperf_record(error={"code": None, "type": "TimeoutError", "message": "secret"}),
        aiperf_record(error={"code": 499, "type": "RequestCancellationError", "message": ""}),
        aiperf_record(was_cancelled=True),
    ]
    found = read(saved(tmp_path, *records))
    assert [(request.outcome, request.http_status, request.finish_reason) for request in found.requests] == [
        ("failed", 503, "error"),
        ("failed", None, "TimeoutError"),
        ("cancelled", None, ""),
        ("cancelled", None, ""),
    ]
    assert found.notes == "Left out 1 warm-up request."


def test_aiperfs_phases_are_runs_only_if_there_are_several(tmp_path):
    low, high = aiperf_record(profiling_index=0, phase_name="low"), aiperf_record(profiling_index=1, phase_name="high")
    assert [request.labels[RUN] for request in read(saved(tmp_path, low, high)).requests] == ["0 low", "1 high"]
    assert read(saved(tmp_path, low)).requests[0].labels == {}


def test_aiperfs_gpu_readings_under_old_and_new_names(tmp_path):
    old = {"gpu_power_usage": 52.5, "gpu_memory_used": 1.5, "memory_temperature": 0.0, "sm_clock_frequency": 255.0}
    new = {"nvidia_temperature": "63.0", "nvidia_power_violation": 2.0, "nvidia_power_usage": float("nan")}
    records = [{"timestamp_ns": T_NS, "gpu_uuid": "GPU-a", "telemetry_data": data} for data in (old, new)]
    assert read(saved(tmp_path, *records)).rows == [
        GpuSample(T_NS, "GPU-a", power_w=52.5, memory_used_bytes=1_500_000_000, sm_clock_mhz=255),
        GpuSample(T_NS, "GPU-a", temperature_c=63, power_cap_ns_total=2000),
    ]


def test_a_guidellm_sweep_has_named_runs_on_one_clock(tmp_path):
    served = guidellm_request(response_id="cmpl-1", input_metrics={"cached_tokens": 4})
    refused = guidellm_request(T + 1, "Client error '400 Bad Request' for url 'secret'")
    never_sent = guidellm_request(T + 2, "Request was cancelled", request_start_time=None, info=None)
    benchmarks = [
        guidellm_benchmark([served], config={"strategy": {"type_": "throughput"}}),
        guidellm_benchmark([], [refused], [never_sent], config={"strategy": {"type_": "constant", "rate": 1.954}}),
    ]
    requests = read(saved(tmp_path, {"benchmarks": benchmarks})).requests
    assert [(each.id, each.labels[RUN], each.outcome, each.http_status) for each in requests] == [
        ("cmpl-1", "0 throughput", "completed", None),
        (f"own-{T + 1}", "1 constant 1.95/s", "failed", 400),
        (f"own-{T + 2}", "1 constant 1.95/s", "cancelled", None),
    ]
    assert {(each.model, each.replica, each.clock) for each in requests} == {("m", "", "epoch")}
    assert requests[0].cached_tokens == 4


def test_guidellms_warm_up_and_cool_down_are_left_out_as_it_leaves_them_out(tmp_path):
    requests = [guidellm_request(T + offset) for offset in (0, 4.9, 9.9, 11)]
    benchmark = guidellm_benchmark(requests, start_time=T + 5, end_time=T + 10)
    found = read(saved(tmp_path, {"benchmarks": [benchmark]}))
    assert [request.id for request in found.requests] == [f"own-{T + 4.9}", f"own-{T + 9.9}"]
    assert found.notes == "Left out 2 requests of warm-up or cool-down."


def test_a_guidellm_sample_is_noted_with_the_true_total(tmp_path):
    benchmark = guidellm_benchmark(
        [guidellm_request()], metrics={"request_totals": {"successful": 900, "errored": 100}}
    )
    assert "a sample: 1 of 1,000 requests" in read(saved(tmp_path, {"benchmarks": [benchmark]})).notes


def test_old_guidellms_mark_for_no_first_token_is_not_a_time(tmp_path):
    benchmark = guidellm_benchmark([guidellm_old_request(first_token_time=-1.0)])
    assert figures(read(saved(tmp_path, {"benchmarks": [benchmark]})).requests[0]) == (None, None, 150)


def test_llmperfs_error_codes_are_statuses_only_where_they_can_be(tmp_path):
    blank = {"ttft_s": 0, "end_to_end_latency_s": 0, "error_msg": "secret"}
    responses = [llmperf_response(error_code=code, **blank) for code in (429, -100, "secret", None)]
    found = read(saved(tmp_path, responses))
    assert [(request.outcome, request.http_status, request.finish_reason) for request in found.requests] == [
        ("failed", 429, "error"),
        ("failed", None, "error -100"),
        ("failed", None, "error"),
    ]
    assert list(found.file.first_skipped.values()) == ["item 4"]
