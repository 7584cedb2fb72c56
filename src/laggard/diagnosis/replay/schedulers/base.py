"""What a model of a scheduler is given, and what it gives."""

from collections.abc import Callable, Generator, Mapping
from typing import NamedTuple

from laggard.records.engines import ENGINES, Engine, EngineSettings

UNLIMITED = 10**12
SLOTS_TRIED = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048)
TOKENS_TRIED = tuple(2**power for power in range(5, 16))


class Jobs(NamedTuple):
    """The sequences that one engine gets, in the order of their arrival."""

    prompt: list[int]
    output: list[int]  # The steps in which it gets tokens. Without speculation, those are its tokens.
    allowed: list[int]  # The most that it asked for.
    cached: list[int]  # Of the prompt, which has at least one token more.
    shared: list[int]  # Of those cached, the tokens that take no room of their own.
    drafts: int = 0  # Further tokens of each decode.
    is_exact: bool = False  # They ignore the end-of-text token, as those of load tests do.


# A step's decodes, the tokens that they attend to, its prefills, their tokens, and each of those times its context.
Batch = tuple[int, int, int, int, float]
# Is sent the number of arrivals so far, and yields the next step. None, which is no step, says that it has no jobs.
Plan = Generator[Batch | None, int, None]
# Gets three numbers for each stint: a job, the step in which its prefill gave it a token, and its last step before it
# ended or was evicted. In between it got a token in every step that had decodes.
Stints = list[int]


class Flag(NamedTuple):
    """An engine's flag whose change can be replayed."""

    default: str  # Assumed where nothing says. "" is no limit.
    kind: type[int] | type[float] | type[bool] = int
    least: float = 1
    tried: tuple[int, ...] = ()  # The values that `tune` tries: none for a flag that takes more memory.


class Scheduler(NamedTuple):
    name: str  # A key of `ENGINES`.
    plan: Callable[[EngineSettings, Jobs, Stints], Plan]
    flags: Mapping[str, Flag]
    refusal: Callable[[EngineSettings], str | None]  # Why the engine would not start so.
    overlaps: Callable[[EngineSettings], bool]  # Whether a step is planned while the one before it runs.
    overlap_flag: Callable[[bool], Mapping[str, str]]
    launches_itself: Callable[[EngineSettings], bool]  # Then it takes in no result while it launches a step.
    cache_tokens: Callable[[EngineSettings], int]
    cache_flag: Callable[[EngineSettings, int], Mapping[str, str]]  # For a cache of so many tokens.

    @property
    def engine(self) -> Engine:
        return ENGINES[self.name]


def is_on(value: str | None, default: bool = False) -> bool:
    return default if value is None else value.lower() in ("true", "1")
