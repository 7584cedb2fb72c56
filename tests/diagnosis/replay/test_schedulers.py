"""What must hold of any run. `tests/engine/test_replayed_schedulers.py` holds them to the real ones."""

import random

import numpy as np
import pytest

from laggard.diagnosis.replay.clock import CannotRun, Draw, play
from laggard.diagnosis.replay.costs import Costs, Prices, Seen, Upset
from laggard.diagnosis.replay.schedulers import SCHEDULERS
from laggard.diagnosis.replay.schedulers.base import Jobs
from laggard.records.engines import EngineSettings

EXACT = Seen.exactly(np.array([1, 10**6]))  # So no step is larger than those seen.
TEN_MS = Costs(Prices(step=10), (EXACT, EXACT))
IN_TURN = {"vllm": {"--async-scheduling": "false"}, "sglang": {"--disable-overlap-schedule": "true"}}


def played(engine, flags, calls, costs=TEN_MS, most_steps=10**6):
    """Each call is its arrival, prompt, output, and optionally its cached tokens."""
    scheduler = SCHEDULERS[engine]
    at, prompt, output, cached = map(list, zip(*((*call, 0)[:4] for call in calls), strict=True))
    jobs = Jobs(
        prompt,
        output,
        [n + 9 * (len(calls) % 2) for n in output],
        cached,
        [n // 2 for n in cached],
        0,
        len(calls) % 4 == 0,
    )
    return play(scheduler, EngineSettings(flags, engine), costs, jobs, np.array(at, float), Draw(), 1, most_steps)


def test_vllm_decodes_beside_a_prefill_and_sglang_stops_for_it():
    calls = [(0, 4, 6), (15, 250, 1)]
    vllm = played("vllm", IN_TURN["vllm"] | {"--max-num-batched-tokens": "100"}, calls)
    sglang = played("sglang", IN_TURN["sglang"] | {"--chunked-prefill-size": "100"}, calls)
    assert (vllm.prefill_tokens.tolist(), vllm.max_gap[0]) == ([4, 0, 99, 99, 52, 0], 10)
    assert (sglang.prefill_tokens.tolist()[:6], sglang.max_gap[0]) == ([4, 0, 100, 100, 50, 0], 40)


@pytest.mark.parametrize("engine", SCHEDULERS)
def test_a_step_that_is_planned_ahead_makes_an_arrival_wait_one_step_more(engine):
    calls = [(0, 4, 20), (15, 4, 1)]
    assert [played(engine, flags, calls).first_token[1] for flags in (IN_TURN[engine], {})] == [30, 40]


def test_a_scheduler_that_launches_steps_itself_hands_over_each_token_a_launch_late():
    launches = {(kind, False): (0, 1) for kind in (False, True)}
    result = played("sglang", {}, [(0, 4, 3)], Costs(Prices(step=10), (EXACT, EXACT), launches=launches))
    assert (result.first_token[0], result.last_token[0]) == (
        20,
        40,
    )  # The fourth step is launched before it hears the end.


def test_a_stall_delays_only_the_steps_that_it_meets():
    costs = Costs(Prices(step=10), (EXACT, EXACT), upsets=[Upset(15, 1, 100), Upset(500, 1, 100), Upset(950, 2, 70)])
    result = played("vllm", IN_TURN["vllm"], [(0, 4, 3), (700, 4, 3), (1000, 4, 3)], costs)
    assert result.last_token.tolist() == [130, 730, 1070]


def test_a_replay_of_too_many_steps_is_refused():
    with pytest.raises(CannotRun, match="too many steps"):
        played("vllm", {}, [(0, 4, 1000)], most_steps=100)


@pytest.mark.parametrize("engine", SCHEDULERS)
def test_under_any_flags_each_job_gets_all_its_tokens_within_the_limits(engine):
    evictions = 0
    for seed in range(120):
        rng = random.Random(seed)
        slots, budget, cache = rng.choice((1, 3, 8)), rng.choice((8, 40, 300)), rng.choice((272, 400, 4000))
        flags = {flag: rng.choice(("true", "false")) for flag in (*IN_TURN[engine], "--enable-mixed-chunk")}
        flags |= dict.fromkeys(("--max-num-seqs", "--max-running-requests"), slots)
        flags |= dict.fromkeys(("--max-num-batched-tokens", "--chunked-prefill-size"), budget)
        flags |= {"--num-gpu-blocks-override": cache // 16 + 1, "--max-total-tokens": cache}
        flags |= {"--long-prefill-token-threshold": rng.choice((0, 5)), "--prefill-decode-interval": rng.choice((0, 2))}
        prompts = [rng.randint(1, 150) for _ in range(rng.randint(1, 30))]
        calls = sorted((rng.uniform(0, 900), n, rng.randint(1, 120), rng.choice((0, n - 1))) for n in prompts)
        result = played(engine, {flag: str(value) for flag, value in flags.items()}, calls)
        for job, (at, _, output, _) in enumerate(calls):
            counts = result.gaps.weighted(np.arange(len(calls)) == job) * ~np.isnan(result.gaps.ms)
            gaps = np.repeat(result.gaps.ms, counts.astype(int))
            assert result.first_token[job] >= at + 10 - 1e-6
            assert gaps.size == output - 1, seed
            assert gaps.sum() == pytest.approx(result.last_token[job] - result.first_token[job])
            assert gaps.max(initial=0) == np.nan_to_num(result.max_gap[job])
        assert result.decodes.max() <= slots
        assert (result.decodes + result.prefill_tokens).max() <= budget
        evictions += result.evictions
    assert evictions > 5
