import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from benchmarks.compare import bursty, timings, verdicts
from laggard.records.rows import OUTCOMES
from laggard.reports.comparing.intervals import Spread
from laggard.reports.comparing.verdict import compare
from laggard.reports.timings.table import Values


@pytest.fixture
def random():
    return np.random.default_rng(1)


def steady(random, count, ms=100.0, sigma=0.05):
    return ms * random.lognormal(0, sigma, count)


def with_outcome(ms, outcome, rows):
    places = np.zeros(ms.size)
    places[rows] = OUTCOMES.index(outcome)
    side = timings(e2e=np.where(places > 0, np.nan, ms), outcome=places)
    side.outcomes = {"completed": int(np.sum(places == 0)), outcome: int(np.sum(places > 0))}
    return side


def row(found, metric, percentile):
    [one] = [each for each in found["metrics"] if (each["metric"], each["percentile"]) == (metric, percentile)]
    return one


def test_equal_bursty_pairs_are_seldom_called_changed():
    assert verdicts("equal, bursts of 20", 25, 20_000)["inconclusive"] >= 23


def test_a_rise_of_40_percent_is_found():
    assert verdicts("40% rise, bursts of 20", 10, 20_000)["worse"] >= 9


@pytest.mark.parametrize("case", ["two shapes", "within a bucket", "lengths doubled"])
def test_a_change_of_mix_alone_is_no_regression(case):
    assert set(verdicts(f"mix alone, {case}", 3, 4000)) <= {"inconclusive", "unchanged"}


def test_a_rise_is_found_behind_a_lighter_mix(random):
    def side(long_share, factor):
        prompts = np.where(random.random(2000) < long_share, 4000.0, 100.0)
        return timings(prompt_tokens=prompts, e2e=steady(random, 2000, factor) * prompts)

    found = compare(side(0.7, 1), side(0.05, 1.3))
    p90 = row(found, "e2e", "p90")
    assert (found["verdict"], found["mix"]["reweighted"]) == ("worse", True)
    assert p90["as_measured"]["after_ms"] < p90["as_measured"]["before_ms"]
    assert p90["change_interval_ms"][0] < p90["after_ms"] - p90["before_ms"] < p90["change_interval_ms"][1]
    assert p90["change"] == pytest.approx(0.3, abs=0.05)


def test_shapes_that_one_side_lacks_are_left_out_and_counted(random):
    prompts = np.where(np.arange(2000) % 4, 100.0, 9000.0)
    before = timings(prompt_tokens=np.full(2000, 100.0), e2e=steady(random, 2000))
    found = compare(before, timings(prompt_tokens=prompts, e2e=steady(random, 2000, 1) * prompts))
    assert (found["verdict"], found["mix"]["left_out"]) == ("unchanged", {"before": 0, "after": 0.25})


@pytest.mark.parametrize(
    ("prompt", "output", "verdict", "metrics"),
    [(4000, 50, "inconclusive", set()), (1024, 400, "worse", {"ttft"}), (1024, 51, "worse", {"ttft", "e2e"})],
)
def test_only_what_both_sides_shapes_allow_is_compared(random, prompt, output, verdict, metrics):
    def side(prompt, output, ms):
        sizes = {"prompt_tokens": np.full(600, prompt), "output_tokens": np.full(600, output)}
        return timings(**sizes, ttft=steady(random, 600, ms), e2e=steady(random, 600, 9 * ms))

    found = compare(side(1023, 50, 100), side(prompt, output, 300))
    assert (found["verdict"], {each["metric"] for each in found["metrics"]}) == (verdict, metrics)


def test_a_relative_interval_agrees_with_the_one_in_ms_and_stays_above_minus_100_percent(random):
    rows = compare(timings(e2e=bursty(random, 600)), timings(e2e=bursty(random, 600) / 2))["metrics"]
    assert all(np.array_equal(np.sign(each["change_interval"]), np.sign(each["change_interval_ms"])) for each in rows)
    assert all(-1 < each["change_interval"][0] < each["change"] < each["change_interval"][1] for each in rows)


def test_bursts_widen_an_interval(random):
    ms = bursty(random, 10_000)
    in_order, shuffled = (
        row(compare(timings(e2e=each), timings(e2e=each)), "e2e", "p50") for each in (ms, random.permutation(ms))
    )
    assert in_order["change_interval_ms"][1] > 2 * shuffled["change_interval_ms"][1]


def test_a_few_dozen_requests_give_a_verdict_from_the_median(random):
    found = compare(timings(e2e=steady(random, 30, 100, 0.2)), timings(e2e=steady(random, 30, 200, 0.2)))
    assert (found["verdict"], [each["percentile"] for each in found["metrics"]]) == ("worse", ["p50"])


def test_nothing_is_called_unchanged_without_a_p99(random):
    found = compare(timings(e2e=steady(random, 300, sigma=0.01)), timings(e2e=steady(random, 300, sigma=0.01)))
    assert (found["verdict"], found["requests_needed"]) == ("inconclusive", 500)


def test_the_requests_said_to_be_needed_settle_it(random):
    def pair(count):
        return compare(timings(e2e=steady(random, count, sigma=0.25)), timings(e2e=steady(random, count, sigma=0.25)))

    first = pair(2000)
    assert first["verdict"] == "inconclusive"
    assert pair(first["requests_needed"])["verdict"] == "unchanged"


@pytest.mark.parametrize(("ttft", "verdict"), [(102, "better"), (130, "mixed")])
def test_only_a_rise_that_matters_makes_a_gain_mixed(random, ttft, verdict):
    before = timings(ttft=steady(random, 3000), e2e=steady(random, 3000, 900))
    assert (
        compare(before, timings(ttft=steady(random, 3000, ttft), e2e=steady(random, 3000, 600)))["verdict"] == verdict
    )


def test_a_rise_in_the_far_tail_alone_is_worse(random):
    after = steady(random, 20_000) * np.where(random.random(20_000) < 0.005, 10, 1)
    found = compare(timings(e2e=steady(random, 20_000)), timings(e2e=after))
    assert (found["verdict"], row(found, "e2e", "p99.9")["verdict"]) == ("worse", "worse")


def test_one_large_stall_is_not_proof_but_stands_in_the_way_of_better(random):
    after = steady(random, 1000, 70)
    after[500:520] = 5000
    found = compare(timings(e2e=steady(random, 1000)), timings(e2e=after))
    assert (found["verdict"], found["reason"]) == ("inconclusive", "rise")


@pytest.mark.parametrize(
    ("outcome", "rows", "verdict"),
    [
        ("failed", slice(0, None, 20), "worse"),
        ("failed", slice(700, None), "worse"),
        ("failed", slice(None), "worse"),
        ("failed", slice(988, None), "inconclusive"),
        ("failed", slice(5, 6), "better"),
        ("cancelled", slice(0, None, 10), "inconclusive"),
    ],
)
def test_requests_that_did_not_complete_outweigh_the_faster_rest(random, outcome, rows, verdict):
    found = compare(timings(e2e=steady(random, 1000)), with_outcome(steady(random, 1000, 50), outcome, rows))
    assert found["verdict"] == verdict


@given(st.lists(st.floats(0, 1e6) | st.sampled_from([0.0, 5.0]), min_size=1, max_size=80))
@example([1e-300] * 21 + [5.0] * 19)
def test_a_side_against_itself_has_not_changed(ms):
    assert compare(timings(e2e=np.array(ms)), timings(e2e=np.array(ms)))["verdict"] == "inconclusive"


@given(st.lists(st.tuples(st.floats(0, 1e6), st.integers(1, 4)), min_size=1, max_size=30), st.floats(0, 1))
def test_percentiles_with_equal_weights_are_numpys(pairs, level):
    ms, times = map(np.array, zip(*pairs, strict=True))
    spread = Spread(Values(np.arange(ms.size), ms, times), np.ones(ms.size))
    assert spread.ranked.at([level]) == pytest.approx([np.quantile(np.repeat(ms, times), level)], abs=1e-6)
