import json
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from laggard.files import load
from laggard.reports import columns, sample
from laggard.reports.columns import Column, Scratch

NUMBERS = st.floats(0, 1e12) | st.sampled_from([0.0, -0.0, 1.5, float("nan")])


@given(st.lists(st.lists(NUMBERS, max_size=30), max_size=4), st.floats(0, 1))
def test_percentiles_over_pieces_are_numpys(pieces, level):
    pieces.append([7.0])
    with Scratch() as scratch:
        column = Column(scratch)
        for piece in pieces:
            column.add(np.array(piece, dtype=float))
        expected = np.nanquantile(np.concatenate(pieces), [0, level, 1])
        assert column.quantiles([0, level, 1]) == pytest.approx(expected, rel=1e-9, abs=1e-3)


def test_a_sample_keeps_the_slowest_and_stands_for_all():
    rng = np.random.default_rng(0)
    e2e, ttft = rng.lognormal(5, 1, 50_000), rng.lognormal(2, 1, 50_000)
    weights = sample.reweighted([e2e, ttft], np.ones(e2e.size), 100)
    assert weights.sum() == e2e.size
    assert np.count_nonzero(weights) < 1500
    assert (weights[np.argsort(e2e)[-100:]] == 1).all()
    assert (weights[np.argsort(ttft)[-100:]] == 1).all()
    assert np.average(e2e, weights=weights) == pytest.approx(e2e.mean(), rel=0.02)
    again = sample.reweighted([e2e[weights > 0]], weights[weights > 0], 30)
    assert again.sum() == e2e.size
    assert np.average(e2e[weights > 0], weights=again) == pytest.approx(e2e.mean(), rel=0.05)


@pytest.fixture
def log(tmp_path):
    rng, lines = random.Random(0), ["request_id,run,start_time,latency_ms,ttft_ms,prompt_tokens,output_tokens"]
    for n in range(600):
        ttft = rng.lognormvariate(4, 1)
        lines.append(f"r{n},{'ab'[n % 2]},{1770000000 + n},{ttft + 500:.3f},{ttft:.3f},{rng.choice((20, 900))},50")
    (path := tmp_path / "log.csv").write_text("\n".join(lines))
    return path


@pytest.fixture
def small_blocks(monkeypatch):
    def shrink():
        monkeypatch.setattr(load, "BLOCK_ROWS", 250)
        monkeypatch.setattr(load, "MAX_JOINED_ROWS", 250)
        monkeypatch.setattr(columns, "IN_MEMORY_BYTES", 1000)
        monkeypatch.setattr(sample, "ALL_UP_TO", 50)
        monkeypatch.setattr(sample, "SLOWEST_KEPT", 20)

    return shrink


def test_a_log_read_in_blocks_gives_the_same_figures(cli, log, small_blocks):
    def figures(report):
        return [report[key] for key in ("requests", "first_ns", "last_ns", "latency_ms", "shapes")]

    whole = cli("report", log, "--json").json()
    small_blocks()
    split = cli("report", log, "--json").json()
    assert (whole["tail"]["sampled"], split["tail"]["sampled"]) == (False, True)
    assert list(map(figures, [split, *split["runs"]])) == list(map(figures, [whole, *whole["runs"]]))
    assert [each["id"] for each in split["slowest"]] == [each["id"] for each in whole["slowest"]]


def test_explain_looks_through_every_block(cli, log, small_blocks):
    def ids(*flags):
        return [json.loads(line)["id"] for line in cli("explain", log, "--json", *flags).out.splitlines()]

    whole = ids("--slowest", 7)
    small_blocks()
    assert ids("--slowest", 7) == whole
    assert ids("--id", "r599") == ["r599"]


def test_too_much_to_join_is_refused_with_the_limit(cli, log, small_blocks, tmp_path):
    (other := tmp_path / "bench.json").write_text(json.dumps({"ttfts": [0.1], "itls": [[0.1]], "output_lens": [2]}))
    small_blocks()
    done = cli("report", other, log)
    assert (done.code, "joined up to 250 rows" in done.err) == (2, True)
