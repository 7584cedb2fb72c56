"""The results of vLLM's and SGLang's benchmarks."""

import pytest

from laggard.errors import LaggardError
from laggard.files.file import HEAD_CHARS
from laggard.records.rows import RUN, UNTIMED
from tests.support.load_tools import T, figures, lists, read, saved, sglang_run, vllm_run


def without(run, *keys):
    return {key: value for key, value in run.items() if key not in keys}


def test_a_monotonic_clock_is_moved_to_end_at_the_files_date(tmp_path):
    first, last = read(saved(tmp_path, vllm_run(start_times=[50.0, 52.5], latencies=[0.15, 0.2]))).requests
    assert (first.clock, first.model) == ("relative", "m")
    assert (last.start_ns - first.start_ns, last.end_ns) == (2_500_000_000, T * 10**9)
    assert figures(last) == (100, 30, 200)


def test_without_times_of_day_requests_get_distinct_ends_and_a_note(tmp_path):
    found = read(saved(tmp_path, vllm_run(3)))
    assert {request.clock for request in found.requests} == {"none"}
    assert len({request.end_ns for request in found.requests}) == 3
    assert "TTFT plus the gaps" in found.notes


@pytest.mark.parametrize("in_an_array", [False, True])
def test_runs_stay_apart(tmp_path, in_an_array):
    runs = [vllm_run(1), without(vllm_run(), *lists(0)), vllm_run(1, request_rate="inf", max_concurrency=8)]
    found = read(saved(tmp_path, *([runs] if in_an_array else runs)))
    assert [request.labels[RUN] for request in found.requests] == ["0 4/s", "2 concurrency 8"]
    assert len({request.replica for request in found.requests}) == 2
    assert "Run 1: Left out" in found.notes


def test_zero_is_not_a_time(tmp_path):
    run = vllm_run(3, completed=2, ttfts=[0.1, 0, 0], itls=[[0.05], [], []], output_lens=[2, 0, 0], median_ttft_ms=50)
    found = read(saved(tmp_path, run | {"errors": ["", "", "Bad Gateway"]}))
    timed, blank, failed = found.requests
    assert (timed.finish_reason, failed.outcome, failed.http_status) == ("", "failed", 502)
    assert (blank.outcome, blank.finish_reason, blank.first_chunk_ns) == ("completed", UNTIMED, None)
    assert "1 request completed with no output" in found.notes
    assert "median TTFT of 50.0 ms" in found.notes


def test_a_default_vllm_file_gives_end_to_end_and_finds_its_failures(tmp_path):
    found = read(saved(tmp_path, without(vllm_run(2, latencies=[0.2, 0.0, 0.3]), *lists(0))))
    assert [request.outcome for request in found.requests] == ["completed", "failed", "completed"]
    assert figures(found.requests[0]) == (None, None, 200)
    assert "--save-detailed" in found.notes


def test_embeddings_have_only_end_to_end(tmp_path):
    run = without(vllm_run(1, latencies=[0.02]), "ttfts", "itls", "output_lens", "output_throughput")
    found = read(saved(tmp_path, run))
    assert (figures(found.requests[0]), found.requests[0].prompt_tokens, found.notes) == ((None, None, 20), 7, "")


def test_no_gaps_for_many_tokens_leaves_the_end_unknown(tmp_path):
    found = read(saved(tmp_path, sglang_run(itls=[[], []], output_lens=[200, 1], cached_tokens=[4, 0])))
    many, one = found.requests
    assert (many.finish_reason, figures(many)[0], many.cached_tokens, many.model) == (UNTIMED, 100, 4, "m")
    assert (one.finish_reason, figures(one)) == ("", (100, None, 100))
    assert "only the first token's time is known" in found.notes


def test_an_unstreamed_run_has_an_end_and_no_first_token(tmp_path):
    found = read(saved(tmp_path, sglang_run(itls=[[], []], median_e2e_latency_ms=100.01)))
    assert {figures(request) for request in found.requests} == {(None, None, 100)}


@pytest.mark.parametrize(
    "fault",
    [
        {"ttfts": [0.1, -0.1]},
        {"ttfts": [0.1, 1e9]},
        {"ttfts": [0.1, "soon"]},
        {"itls": [[0.02, 0.03], [0.02, -0.03]]},
        {"latencies": [0.15, 0.05]},
        {"start_times": [5.0, 5e9]},
    ],
)
def test_a_bad_time_costs_only_its_request(tmp_path, fault):
    found = read(saved(tmp_path, vllm_run(**fault)))
    assert [figures(request) for request in found.requests] == [(100, 30, 150)]
    assert list(found.file.first_skipped.values()) == ["request 2"]


def test_lists_that_do_not_line_up_are_refused(tmp_path):
    with pytest.raises(LaggardError, match=r"differ in length \(ttfts 1, itls 2"):
        read(saved(tmp_path, vllm_run(ttfts=[0.1])))


def test_a_run_is_recognised_when_one_list_fills_the_head(tmp_path):
    run = {"generated_texts": ["x" * HEAD_CHARS, ""]} | without(vllm_run(), "generated_texts")
    assert len(read(saved(tmp_path, run)).requests) == 2
