"""The replay's schedulers and clock against the engines' own step loops, step for step."""

import random

import numpy as np
import pytest

from lab.sim import bare
from lab.sim.bench import Case
from lab.sim.plan import Call
from laggard.diagnosis.replay.clock import Draw, play
from laggard.diagnosis.replay.costs import Costs, Prices, Seen
from laggard.diagnosis.replay.schedulers import SCHEDULERS
from laggard.diagnosis.replay.schedulers.base import Jobs
from laggard.records.engines import EngineSettings

pytestmark = pytest.mark.timeout(900)
EXACT = Seen.exactly(np.array([1, 10**6]))  # So no step is larger than those seen.
ONE_EACH = Costs(Prices(step=1), (EXACT, EXACT))


def vllm_flags(rng):
    chunks = rng.random() < 0.8
    return {
        "--max-num-seqs": rng.choice((1, 3, 8, 16)),
        "--max-num-batched-tokens": rng.choice((16, 50, 200, 512)) if chunks else 512,
        "--long-prefill-token-threshold": rng.choice((0, 0, 7, 40)) if chunks else 0,
        "--enable-chunked-prefill": chunks,
        "--async-scheduling": rng.random() < 0.6,
        "--num-gpu-blocks-override": rng.choice((22, 30, 50, 400)),
        "--scheduler-reserve-full-isl": rng.random() < 0.7,
        "--enable-prefix-caching": rng.random() < 0.5,
    }


def sglang_flags(rng):
    return {
        "--max-running-requests": rng.choice((2, 4, 8, 16)),
        "--chunked-prefill-size": rng.choice((32, 100, 400, -1)),
        "--max-prefill-tokens": rng.choice((150, 16384)),
        "--enable-mixed-chunk": rng.random() < 0.4,
        "--prefill-decode-interval": rng.choice((0, 0, 3)),
        "--schedule-conservativeness": rng.choice((0.1, 0.1, 1.0)),
        "--disable-overlap-schedule": rng.random() < 0.3,
        "--max-total-tokens": (tokens := rng.choice((400, 400, 700, 6000))),
        "--disable-radix-cache": tokens < 6000,  # With it, an evicted request may find some of its chunks again.
    }


def case_of(seed, flags_of):
    rng, calls, at = random.Random(seed), [], 0
    flags = {flag: str(value).lower() for flag, value in flags_of(rng).items()}
    for number in range(40):
        at += rng.expovariate(1 / rng.choice((0.3, 6, 25)))
        calls.append(Call(str(number), at, rng.choice((rng.randint(1, 40), rng.randint(1, 220))), rng.randint(1, 80)))
    return Case(flags, calls, unused=rng.choice((0, 5, 20)))


def replayed(engine, case):
    """Each step's batch, and each call's first and last token and longest gap."""
    batches = []

    def watched(*arguments):
        plan, arrived = SCHEDULERS[engine].plan(*arguments), None
        while True:
            batches.append(plan.send(arrived))
            arrived = yield batches[-1]

    at, prompt, output = map(list, zip(*((call.at, call.prompt, call.output) for call in case.calls), strict=True))
    jobs = Jobs(
        prompt, output, [tokens + case.unused for tokens in output], [0] * len(at), [0] * len(at), 0, not case.unused
    )
    scheduler, settings = SCHEDULERS[engine]._replace(plan=watched), EngineSettings(case.flags, engine)
    played = play(scheduler, settings, ONE_EACH, jobs, np.array(at), Draw(), 1, 10**6)
    return [batch for batch in batches if batch and any(batch)], played


def batch_of(step):
    decodes, prefills = ([each for each in step.members if bool(each.prefill) == kind] for kind in (False, True))
    attention = sum(each.prefill * (each.context + each.prefill / 2) for each in prefills)
    return len(decodes), sum(it.context for it in decodes), len(prefills), sum(it.prefill for it in prefills), attention


def check(engine, cases):
    evictions = 0
    for case, steps in zip(cases, bare.play(engine, cases), strict=True):
        batches, played = replayed(engine, case)
        assert batches == list(map(batch_of, steps)), case.flags
        times = [[step.taken_in for step in steps if call.id in step.emitted] for call in case.calls]
        assert played.first_token == pytest.approx([own[0] for own in times]), case.flags
        assert played.last_token == pytest.approx([own[-1] for own in times]), case.flags
        assert np.nan_to_num(played.max_gap) == pytest.approx([max(np.diff(own), default=0) for own in times])
        evictions += played.evictions
    assert evictions >= len(cases) / 4


@pytest.mark.engine
def test_the_replay_plans_each_step_as_vllms_real_scheduler_does():
    check("vllm", [case_of(seed, vllm_flags) for seed in range(40)])


@pytest.mark.sglang
def test_the_replay_plans_each_step_as_sglang_does():
    check("sglang", [case_of(seed, sglang_flags) for seed in range(16)])
