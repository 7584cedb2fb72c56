"""What the lab does: each engine, and the faults that it meets, at their seconds into the run."""

from dataclasses import dataclass, field

from lab import faults
from lab.faults import Fault

SECONDS = 16


@dataclass(frozen=True)
class Scenario:
    faults: list[tuple[float, Fault]] = field(default_factory=list)
    sigma: float = 0.5  # Of the logarithm of lengths. The mean length, and so the load, stays the same.
    heap: int = 0  # Objects for the garbage collector to walk.
    cold: bool = False  # It takes the engine's first requests.
    under_graphs: bool = False  # Also judge it with its collective times withheld, as on a GPU.


@dataclass(frozen=True)
class Bench:
    """One engine. Its scenarios share their background load, and a replay of it without faults."""

    options: dict
    rate: float
    scenarios: dict[str, Scenario]


HEAP = 12_000_000
ONE_RANK = {"flags": ["--max-num-seqs", "8", "--max-num-batched-tokens", "512"]}
QUEUE = Scenario([(3, faults.burst()), (10, faults.burst(28, "acme"))])
LONG_PREFILL = Scenario([(3, faults.long_prompt(2400)), (10, faults.long_prompt(1600, "birch"))])
GC_PAUSE = Scenario([(4, faults.collect()), (11, faults.collect())], heap=HEAP)

BENCHES = {
    "one_rank": Bench(
        ONE_RANK,
        rate=6,
        scenarios={
            "healthy": Scenario(),
            "uniform_lengths": Scenario(sigma=0),
            "mixed_lengths": Scenario(sigma=1),
            "queue": QUEUE,
            "long_prefill": LONG_PREFILL,
            "gc_pause": GC_PAUSE,
            "stopped": Scenario([(4, faults.stop("engine", 900)), (11, faults.stop("worker0", 600))]),
            "neighbour": Scenario([(5, faults.busy_neighbours(3, 4))]),
            "cpu_quota": Scenario([(5, faults.cpu_quota(0.5, 4))]),
            "front_end": Scenario([(4, faults.block_front_end(1000)), (11, faults.block_front_end(700))]),
            "slow_client": Scenario([(3, faults.slow_client(1.5)), (9, faults.slow_client(2.5))]),
            "jit_compile": Scenario([(5, faults.compile_kernel())]),
            "two_at_once": Scenario([(5, faults.burst()), (5.6, faults.collect())], heap=HEAP),
        },
    ),
    "small_cache_async": Bench(
        {"async_scheduling": True, "flags": ["--num-gpu-blocks-override", "48", "--max-model-len", "1024"]},
        rate=6,
        scenarios={"preemption": Scenario([(3, faults.cache_hogs())])},
    ),
    "two_ranks_compiled": Bench(
        {"ranks": 2, "compiled": True, "gpus": True, "flags": ["--max-num-seqs", "32"]},
        rate=3,
        scenarios={
            "cold_start": Scenario(cold=True),
            "healthy_two_ranks": Scenario(),
            "straggler": Scenario([(4, faults.slow_rank(1, 30, 7))]),
            "straggler_from_start": Scenario([(0, faults.slow_rank(0, 25, SECONDS + 1))]),
            "hot_gpu_simulated": Scenario([(4, faults.hot_gpu(1, 30, 7))], under_graphs=True),
        },
    ),
}
