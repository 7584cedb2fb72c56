"""One replica as the replay has it, and what it does with some traffic."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.diagnosis.replay.clock import CannotRun, Draw, Played, play
from laggard.diagnosis.replay.costs import Costs
from laggard.diagnosis.replay.schedulers.base import Jobs, Scheduler
from laggard.diagnosis.replay.traffic import Traffic
from laggard.records.engines import EngineSettings


@dataclass(frozen=True)
class Replica:
    name: str
    scheduler: Scheduler
    flags: Mapping[str, str]  # As recorded, or else as its rows show, or else by default.
    costs: Costs
    groups: int = 1  # Data-parallel engines.
    drafts: int = 0  # Speculative tokens in each decode.
    shared: float = 0  # Of cached tokens, the share that running requests have in common.
    is_exact: bool = False  # Its requests ignore the end-of-text token.
    pickup: float = 0  # The time in which an idle scheduler begins on a request.

    @property
    def settings(self) -> EngineSettings:
        return EngineSettings(self.flags, self.scheduler.name)

    @property
    def cache_tokens(self) -> int:
        return self.scheduler.cache_tokens(self.settings)

    def with_flags(self, flags: Mapping[str, str]) -> "Replica":
        return replace(self, flags={**self.flags, **flags})

    def with_cache(self, tokens: int) -> "Replica":
        return self.with_flags(self.scheduler.cache_flag(self.settings, tokens))

    def holding(self, traffic: Traffic) -> "Replica":
        """Whatever was served did fit, as it may where layers keep only a window of the context."""
        longest = int((traffic.prompt + traffic.output).max())
        if longest <= self.cache_tokens:
            return self
        return self.with_cache(longest + (self.settings.number("kv_block") or 16))

    def serve(self, traffic: Traffic, arrivals: Array, draw: Draw, load: float, most_steps: int) -> Played:
        """Each row is one sequence, and they are in the order of `arrivals`."""
        if (longest := int((traffic.prompt + traffic.output).max()) - 1) > self.cache_tokens:
            raise CannotRun(f"a cache of {self.cache_tokens:,} tokens cannot hold the longest request, of {longest:,}")
        steps, shared = traffic.output - traffic.drafts_kept, (traffic.cached * self.shared).astype(int)
        columns = traffic.prompt, steps, traffic.allowed - traffic.drafts_kept, traffic.cached, shared
        jobs = Jobs._make([*(column.tolist() for column in columns), self.drafts, self.is_exact])
        return play(self.scheduler, self.settings, self.costs, jobs, arrivals + self.pickup, draw, load, most_steps)


def sequences_of(traffic: Traffic) -> tuple[Traffic, Array]:
    """A row for each sequence, with the row of its request. Those of one request share out its output."""
    rows = np.repeat(np.arange(len(traffic)), traffic.sequences)
    if rows.size == len(traffic):
        return traffic, rows
    each = traffic.take(rows)
    output = -(-each.output // each.sequences)
    kept = np.minimum(each.drafts_kept // each.sequences, output - 1)
    return replace(each, output=output, drafts_kept=kept, sequences=np.ones(rows.size, int)), rows
