"""What a simulated run is given, and what it tells the injector. Times are seconds from the start of the traffic."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

REPLICA = "sim"
TENANT_HEADER = "x-tenant"
EPOCH_NS = 1_790_000_000 * 10**9  # When the virtual monotonic clock read 0.
START_NS = 1000 * 10**9
BLOCK_TOKENS = 16


def monotonic_ns(seconds: float) -> int:
    return START_NS + round(seconds * 1e9)


@dataclass(frozen=True)
class Call:
    id: str
    at: float
    prompt: int
    output: int
    injected: bool = False
    until: float = math.inf  # The model stops it then.
    tenant: str = ""
    group: int = 0  # Its data-parallel engine.
    adapter: str = ""
    schema: str = ""
    compile_s: float = 0
    transfer_s: float = 0  # Its prompt's KV cache comes from elsewhere.
    sampling: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Hardware:
    """For the whole model; each pipeline stage takes its share."""

    weights_s: float  # To read the weights once.
    cache_s: float  # To read a full KV cache once.
    ridge_tokens: float  # With more in a step, computing takes longer than reading the weights.
    wave_tokens: int  # A wave costs the same however few of its tokens are real.
    graph_launch_s: float
    eager_launch_s: float
    noise: float
    logprob_s: float  # For each sequence and each of its logprobs.
    penalty_s: float  # For each sequence with penalties.


@dataclass(frozen=True)
class Change:
    """How the hardware or the model differs for a while."""

    start: float = -math.inf
    end: float = math.inf
    ranks: Collection[int] | None = None  # By default, all.
    slowdown: float = 1
    late_s: float = 0  # Before a worker takes up a step.
    slow_launch_s: float = 0
    acceptance: float | None = None


@dataclass(frozen=True)
class Plan:
    hardware: Hardware
    calls: list[Call]
    cache_tokens: int
    slots: int
    token_budget: int
    largest_graph: int
    prefill_threshold: int = 0
    in_process: bool = False
    width: int = 1  # Ranks in a stage.
    stages: int = 1
    groups: int = 1
    adapter_slots: int = 0
    draft_tokens: int = 0
    acceptance: float = 0
    stream_interval: int = 1
    change: Change = field(default_factory=Change)

    @property
    def graph_sizes(self) -> list[int]:
        """As vLLM spaces them."""
        return [size for size in (1, 2, 4, *range(8, 256, 8), *range(256, 1025, 16)) if size <= self.largest_graph]

    @property
    def layout(self) -> str:
        sizes = {"tp": self.width, "pp": self.stages, "dp": self.groups}
        parallel = " ".join(f"{name}{size}" for name, size in sizes.items() if size > 1)
        return parallel or ("in-process" if self.in_process else "one worker")


@dataclass
class Result:
    """One call, as its client saw it."""

    call: Call
    chunks: list[float] = field(default_factory=list)

    @property
    def done(self) -> float:
        return self.chunks[-1]

    def latency_ms(self, metric: str) -> float:
        if metric == "gap":
            return 1e3 * max((b - a for a, b in zip(self.chunks, self.chunks[1:], strict=False)), default=0)
        return 1e3 * (self.chunks[0 if metric == "ttft" else -1] - self.call.at)


@dataclass
class Run:
    """What the clients and the simulated GPU saw. None of it comes from Laggard."""

    results: dict[str, Result] = field(default_factory=dict)
    evicted: set[str] = field(default_factory=set)
    cache_use: list[float] = field(default_factory=list)  # At each step with work.
    beyond_graphs: list[float] = field(default_factory=list)  # When the decodes alone fitted no graph.
