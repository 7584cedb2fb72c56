"""What the lab does on each real engine, and what that meets. Limits, sizes and times are drawn from the seed."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from random import Random

from lab import faults, features
from lab.engine import BLOCK_TOKENS, Engine
from lab.faults import Fault, Scenario
from lab.load import Call, tokens
from lab.pools import Pools
from lab.sglang import Sglang

HEAP = 12_000_000
SECONDS = (10, 12)


@dataclass(frozen=True)
class Bench:
    """One engine. A seed's scenarios share their background load."""

    options: dict
    rates: tuple[float, float]
    healthy: str  # The name of its run without faults.
    scenarios: Callable[[Random, float], dict[str, Scenario]]  # Given the seconds that the load lasts.
    holder: Call | None = None  # It keeps the KV cache busy.
    output_tokens: tuple[int, int] = (10, 18)  # The mean.
    own_cgroup: bool = False
    engine: type[Engine] = Engine


def _flags(**values: object) -> list[str]:
    return [each for name, value in values.items() for each in (f"--{name.replace('_', '-')}", str(value))]


def _busy_cache(limits: Random, **more: object) -> tuple[list[str], Call, int]:
    """Flags for a small cache, a request that holds 50 to 70% of it, and its size in tokens."""
    blocks = limits.randint(130, 190)
    size = blocks * BLOCK_TOKENS
    prompt = tokens(limits, round(limits.uniform(0.51, 0.58) * size))
    holder = Call(0, len(prompt), round(0.12 * size), "fir", injected=True, part="cache", body={"prompt": prompt})
    return _flags(num_gpu_blocks_override=blocks, max_model_len=size - 2 * BLOCK_TOKENS, **more), holder, size


def _twice(rng: Random, fault: Callable[[], Fault], second: Callable[[], Fault] | None = None, **more) -> Scenario:
    return Scenario([(rng.uniform(1, 2.5), fault()), (rng.uniform(6.5, 8), (second or fault)())], **more)


def _overfilling(rng: Random, cache_tokens: int, **more: bool) -> Scenario:
    """Requests that together need more than the cache holds."""
    prompt, output = rng.randint(80, 260), rng.randint(80, 160)
    count = round(rng.uniform(1.3, 2) * cache_tokens / (prompt + output))
    return Scenario([(rng.uniform(1, 3), faults.cache_hogs(count, prompt, output, **more))])


def one_rank(limits: Random) -> Bench:
    slots, budget = limits.randint(5, 16), limits.choice([256, 384, 512, 1024, 2048])

    def scenarios(rng: Random, _: float) -> dict[str, Scenario]:
        twice = partial(_twice, rng)

        def once(fault: Fault) -> Scenario:
            return Scenario([(rng.uniform(2, 5), fault)])

        def burst() -> Fault:
            return faults.burst(round(slots * rng.uniform(2.5, 4.5)), rng.choice(["echo", "acme"]))

        def stop(process: str) -> Callable[[], Fault]:
            return lambda: faults.stop(process, rng.randint(400, 1500))

        heap, both_s = round(HEAP * rng.uniform(0.7, 1.4)), rng.uniform(2, 5)
        return {
            "uniform_lengths": Scenario(sigma=0),
            "mixed_lengths": Scenario(sigma=1),
            "queue": twice(burst),
            "long_prefill": twice(lambda: faults.long_prompt(rng.randint(1200, 3400), rng.choice(["dune", "birch"]))),
            "gc_pause": twice(faults.collect, heap=heap),
            "stopped": twice(stop("engine"), stop("worker0")),
            "neighbour": once(faults.busy_neighbours(rng.randint(2, 5), rng.uniform(2, 5))),
            "cpu_quota": once(faults.cpu_quota(rng.uniform(0.3, 0.7), rng.uniform(2, 5))),
            "front_end": twice(lambda: faults.block_front_end(rng.randint(400, 1600))),
            "slow_client": twice(lambda: faults.slow_client(rng.uniform(1, 3))),
            "jit_compile": once(faults.compile_kernel(rng.randint(80, 300))),
            "two_at_once": Scenario([(both_s, burst()), (both_s + rng.uniform(0.3, 1), faults.collect())], heap=heap),
        }

    flags = _flags(max_num_seqs=slots, max_num_batched_tokens=budget)
    return Bench({"flags": flags}, (4, 8), "healthy", scenarios, own_cgroup=True)


def small_cache_async(limits: Random) -> Bench:
    blocks = limits.randint(36, 80)

    def scenarios(rng: Random, _: float) -> dict[str, Scenario]:
        return {"preemption": _overfilling(rng, blocks * BLOCK_TOKENS)}

    flags = _flags(num_gpu_blocks_override=blocks, max_model_len=1024)
    return Bench({"async_scheduling": True, "flags": flags}, (4, 8), "healthy_small_cache", scenarios)


def _slowed(rng: Random, fault: Callable[[int, float, float], Fault], **more) -> Scenario:
    return Scenario([(rng.uniform(2, 4), fault(rng.randrange(2), rng.uniform(18, 60), rng.uniform(4, 6)))], **more)


def two_ranks_compiled(limits: Random) -> Bench:
    def scenarios(rng: Random, seconds: float) -> dict[str, Scenario]:
        always = faults.slow_rank(rng.randrange(2), rng.uniform(10, 35), seconds + 1)
        return {
            "cold_start": Scenario(cold=True, once=True),
            "straggler": _slowed(rng, faults.slow_rank),
            "straggler_from_start": Scenario([(0, always)]),
            "hot_gpu_simulated": _slowed(rng, faults.hot_gpu, under_graphs=True),
        }

    options = {"ranks": 2, "compiled": True, "gpus": True, "flags": _flags(max_num_seqs=limits.randint(16, 64))}
    return Bench(options, (2.5, 4), "healthy_two_ranks", scenarios)


def with_features(limits: Random) -> Bench:
    slots, budget = limits.randint(24, 64), limits.choice([256, 512, 1024, 2048])
    flags, holder, cache_tokens = _busy_cache(limits, max_num_seqs=slots, max_num_batched_tokens=budget)
    flags += ["--enable-auto-tool-choice", *_flags(tool_call_parser="hermes", max_loras=1)]

    def scenarios(rng: Random, seconds: float) -> dict[str, Scenario]:
        from_s = rng.uniform(5, 8)
        return {
            "first_use": features.first_use(rng),  # Before anything else asks for logprobs.
            "costly_sampling": features.costly_sampling(rng),
            "slow_grammar": features.slow_grammar(rng),
            "adapter_wait": features.adapter_wait(rng),
            "stream_interval": features.stream_interval(rng),
            "tool_parser": features.tool_parser(rng),
            "starved_worker": Scenario([(rng.uniform(0.3, 1), faults.busy_neighbours(rng.randint(2, 5), seconds))]),
            # The load is played three times over, so that the slow steps have time to seem normal.
            "slow_steps": Scenario(
                [(from_s, faults.slow_steps(rng.uniform(2.7, 4), 3 * seconds + 1 - from_s))],
                plan=lambda calls: [replace(call, delay_s=lap * seconds) for lap in range(3) for call in calls],
            ),
            "blocked_head": features.blocked_head(rng, cache_tokens),
        }

    options = {"adapters": features.ADAPTERS, "whole_vocabulary": True, "flags": flags}
    return Bench(options, (2.5, 4.5), "healthy_features", scenarios, holder)


def speculation(limits: Random) -> Bench:
    drafts = limits.randint(3, 6)
    config = {"method": "ngram", "num_speculative_tokens": drafts, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
    flags, holder, _ = _busy_cache(limits, speculative_config=json.dumps(config), max_num_seqs=limits.randint(16, 48))

    def scenarios(rng: Random, seconds: float) -> dict[str, Scenario]:
        return {"falling_acceptance": features.falling_acceptance(rng, seconds)}

    return Bench({"flags": flags}, (2, 3), "healthy_speculation", scenarios, holder, output_tokens=(35, 55))


def pipeline(limits: Random) -> Bench:
    """Compiled, since vLLM's CPU runner crashes on an eager pipeline."""
    flags, holder, _ = _busy_cache(limits, max_num_seqs=limits.choice([32, 64, 256]))

    def scenarios(rng: Random, _: float) -> dict[str, Scenario]:
        return {"slow_stage": _slowed(rng, faults.slow_rank)}

    return Bench({"stages": 2, "compiled": True, "flags": flags}, (1.5, 3.5), "healthy_pipeline", scenarios, holder)


def data_parallel(limits: Random) -> Bench:
    slots = limits.randint(8, 9)
    flags, holder, _ = _busy_cache(limits, max_num_seqs=slots)
    holder = replace(holder, group=0)

    def scenarios(rng: Random, _: float) -> dict[str, Scenario]:
        return {"imbalance": features.imbalance(rng, slots - 1)}  # The holder has the last slot.

    return Bench({"groups": 2, "flags": flags}, (4, 5.5), "healthy_data_parallel", scenarios, holder, (8, 12))


def sglang(limits: Random) -> Bench:
    """It gets less load than vLLM: each arrival takes a step of its own, and its attention on a CPU is slower."""
    slots, chunk = limits.randint(5, 16), limits.choice([256, 512, 1024, 2048])

    def scenarios(rng: Random, _: float) -> dict[str, Scenario]:
        return {
            "sglang_queue": _twice(rng, lambda: faults.burst(round(slots * rng.uniform(2.5, 4.5)))),
            "sglang_long_prefill": _twice(rng, lambda: faults.long_prompt(rng.randint(800, 2000))),
            "sglang_gc_pause": _twice(rng, faults.collect, heap=round(HEAP * rng.uniform(0.7, 1.4))),
        }

    flags = _flags(max_running_requests=slots, chunked_prefill_size=chunk)
    return Bench({"flags": flags}, (2, 4), "healthy_sglang", scenarios, engine=Sglang)


def sglang_small_cache(limits: Random) -> Bench:
    size = limits.randint(1200, 2500)

    def scenarios(rng: Random, _: float) -> dict[str, Scenario]:
        return {"sglang_retraction": _overfilling(rng, size, ignore_eos=False)}  # Or all their output is reserved.

    # By default it reserves most of each request's output, and so retracts only after many have ended early.
    flags = _flags(max_total_tokens=size, schedule_conservativeness=0.1, max_running_requests=64)
    return Bench({"flags": flags}, (2, 4), "healthy_sglang_small_cache", scenarios, engine=Sglang)


def sglang_two_ranks(limits: Random) -> Bench:
    def scenarios(rng: Random, _: float) -> dict[str, Scenario]:
        return {"sglang_straggler": _slowed(rng, faults.slow_rank)}

    options = {"ranks": 2, "flags": _flags(max_running_requests=limits.randint(16, 64))}
    return Bench(options, (1.5, 2.5), "healthy_sglang_two_ranks", scenarios, engine=Sglang)


def prefill_and_decode_apart(limits: Random) -> Bench:
    slots = limits.randint(6, 12)

    def scenarios(rng: Random, _: float) -> dict[str, Scenario]:
        twice = partial(_twice, rng)
        hogs = faults.load("queue", ["queueing"], round(slots * rng.uniform(1.5, 2.5)), 16, 60, "echo", gap_s=0.02)
        slow_link = faults.slow_transfers(rng.uniform(400, 1200), rng.uniform(3, 5))
        return {
            "prefill_pool_long_prompt": twice(lambda: faults.long_prompt(rng.randint(2500, 3800))),
            "prefill_pool_stopped": twice(
                lambda: faults.in_prefill_pool(faults.stop("engine", rng.randint(800, 1500)))
            ),
            "decode_pool_queue": Scenario([(rng.uniform(2, 4), hogs)]),
            "slow_transfer": Scenario([(rng.uniform(2, 4), slow_link)]),
        }

    prefill_flags = _flags(max_num_batched_tokens=limits.choice([512, 1024, 2048]))
    options = {"flags": _flags(max_num_seqs=slots), "prefill_flags": prefill_flags}
    return Bench(options, (3, 4.5), "healthy_pools", scenarios, engine=Pools)


BENCHES = {
    "one_rank": one_rank,
    "small_cache_async": small_cache_async,
    "two_ranks_compiled": two_ranks_compiled,
    "features": with_features,
    "speculation": speculation,
    "pipeline": pipeline,
    "data_parallel": data_parallel,
    "pools": prefill_and_decode_apart,
    "sglang": sglang,
    "sglang_small_cache": sglang_small_cache,
    "sglang_two_ranks": sglang_two_ranks,
}
