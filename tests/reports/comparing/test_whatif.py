import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.compare import bursty, timings
from laggard.errors import LaggardError
from laggard.records.rows import Verdict
from laggard.records.verdicts import set_charges
from laggard.reports.whatif import Delay, Removals, fan_out, hedge, slowest_in_a_row

COUNT = 100_000


@pytest.fixture
def random():
    return np.random.default_rng(2)


def tail(figures):
    return [figures[name] for name in ("p50", "p90", "p99")]


def simulated(ms, within=0.05):
    return pytest.approx(np.quantile(ms, [0.5, 0.9, 0.99]), rel=within)


def test_a_fan_out_matches_simulated_calls_apart_and_within_one_burst(random):
    found = fan_out(timings(e2e=bursty(random, 2 * COUNT, burst=100)), "e2e", 5)
    own = 100 * random.lognormal(0, 0.5, (COUNT, 5))
    assert tail(found["independent"]) == simulated((own * random.lognormal(0, 0.6, (COUNT, 5))).max(axis=1), 0.08)
    assert tail(found["close_in_time"]) == simulated((own * random.lognormal(0, 0.6, (COUNT, 1))).max(axis=1), 0.08)


def test_a_wide_fan_out_needs_more_requests(random):
    side = timings(e2e=bursty(random, 1000))
    found = fan_out(side, "e2e", 10)
    assert (found["measured"]["too_few"], found["independent"]["too_few"]) == (["p99.9"], ["p99", "p99.9"])
    assert fan_out(side, "e2e", 1001)["close_in_time"] is None


@given(st.lists(st.floats(0, 100), min_size=12, max_size=30), st.integers(1, 12))
def test_the_slowest_in_a_row(ms, calls):
    assert slowest_in_a_row(np.array(ms), calls).tolist() == [
        max(ms[n : n + calls]) for n in range(len(ms) - calls + 1)
    ]


def test_a_hedge_and_its_cost_match_a_simulation(random):
    measured, first, copy = 100 * random.lognormal(0, 1, (3, COUNT))
    found = hedge(timings(e2e=measured), "e2e", Delay(level=0.9))
    delay_ms = np.quantile(first, 0.9)
    answered = np.minimum(first, delay_ms + copy)
    assert tail(found["independent"]) == simulated(answered)
    assert found["extra_requests"] == pytest.approx(0.1)
    assert found["extra_time"] == pytest.approx((answered - delay_ms)[first > delay_ms].sum() / first.sum(), rel=0.05)


def test_a_hedge_does_not_cure_a_long_answer(random):
    outputs = np.where(random.random(5000) < 0.05, 2000.0, 20.0)
    found = hedge(timings(output_tokens=outputs, e2e=outputs * random.normal(10, 0.1, 5000)), "e2e", Delay(ms=500))
    assert found["independent"]["p99"] == pytest.approx(found["measured"]["p99"], rel=0.01)


@pytest.mark.parametrize(("delay_ms", "close_ms"), [(150, 9000), (3000, 3100)])
def test_a_copy_sent_into_the_same_stall_is_as_slow(delay_ms, close_ms):
    starts_ms = 10.0 * np.arange(10_000)
    ms = np.where((starts_ms >= 50_000) & (starts_ms < 52_000), 9000.0, 100.0)
    found = hedge(timings(start_ms=starts_ms, e2e=ms), "e2e", Delay(ms=delay_ms))
    assert (found["independent"]["p99"], found["close_in_time"]["p99"]) == (delay_ms + 100, close_ms)


@pytest.fixture
def without():
    """Tenant `big` is slow itself, and has three quarters of the blame for what the victims lost."""

    def verdict(tenant, own_ms, lost_ms):
        culprits = [{"request": "x", "tenant": "big", "ms": 30}, {"request": "y", "tenant": "small", "ms": 10}]
        charges = [{"cause": "prefill_stall", "ms": lost_ms, "culprits": culprits}]
        parts = ["prefill_stall"], [lost_ms], [0], [0]
        return set_charges(Verdict("r", 0, 1, own_ms + lost_ms, own_ms, *parts, tenant=tenant), charges)

    return Removals([(verdict("small", 100, 0), 900), (verdict("small", 100, 800), 50), (verdict("big", 2000, 0), 50)])


def test_without_a_tenant_its_requests_and_its_blame_are_gone(without):
    found = without.answer("tenant=big")
    assert found["p99_ms"] == {"e2e": {"measured": 2000, "without": 300, "too_few": False}}
    assert found["share_of_requests"] == 0.05
    with pytest.raises(LaggardError, match="such as 'small', 'big'"):
        without.answer("tenant=bog")


def test_a_cause_that_was_not_seen_changes_nothing_and_says_so(without):
    found = without.answer("gc_pause")
    assert found["p99_ms"]["e2e"]["without"] == 2000
    assert "No verdict names" in found["assumptions"][0]


@pytest.fixture
def log(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("latency_ms\n" + "\n".join(str(100 + n % 50) for n in range(200)))
    return path


def test_with_no_flag_it_answers_defaults_and_prints_what_they_assume(cli, log):
    out = cli("whatif", log).out
    assert [text in out for text in ("Slowest of 10", "Hedged after p95", "Assumes:", "* Too few")] == [True] * 4
    assert (
        cli("whatif", log, "--hedge", "120ms", "--json").json()["hedge"][0]["latency_ms"]["e2e"]["extra_requests"]
        == 0.58
    )


@pytest.mark.parametrize("flag", ["--fan-out=0", "--fan-out=1e3", "--hedge=p100", "--hedge=5", "--without=luck"])
def test_a_bad_question_is_refused_in_one_line(cli, log, flag):
    result = cli("whatif", log, flag)
    assert (result.code, result.out, result.err.count("\n")) == (2, "", 1)


def test_on_a_recording_the_defaults_find_the_culprit_and_agree_with_the_report(cli, shared):
    folder = shared / "recordings/long_prefill"
    cause, tenant = cli("whatif", folder, "--json").json()["without"]
    reported = cli("report", folder, "--json").json()["causes"][0]
    assert (cause["cause"], cause["p99_ms"]["ttft"]["without"]) == ("prefill_stall", reported["p99_without_ms"]["ttft"])
    assert tenant["p99_ms"]["ttft"]["without"] < tenant["p99_ms"]["ttft"]["measured"] / 2


def test_completed_requests_without_times_are_said_to_be_left_out(cli, shared):
    found = cli("whatif", shared / "public/vllm-bench/dstack-h100x8-405b-16qps.json.gz", "--fan-out", 2, "--json")
    assert "379 of the completed requests have no times, and are left out." in found.json()["notes"]
