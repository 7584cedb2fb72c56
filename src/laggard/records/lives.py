"""Engine processes over time, and their work. The store adds these up with SQL, and files in Python."""

from dataclasses import dataclass, field

from laggard.records.rows import Process
from laggard.records.selection import LABEL_PREFIX

Setup = dict[str, str]  # By the name that a `Difference` has.


@dataclass
class Life:
    """A stretch in which one live process said the same of itself."""

    process: Process  # Its first row.
    last_ns: int

    @property
    def setup(self) -> Setup:
        process = self.process
        named = {"engine": process.engine, "version": process.version, "model": process.model}
        labels = {LABEL_PREFIX + name: value for name, value in process.labels.items()}
        return {name: value for name, value in named.items() if value} | process.settings | labels


@dataclass
class Served:
    """Some requests, of every outcome."""

    requests: int = 0
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    replicas: set[str] = field(default_factory=set)
    first_ns: int = 0  # The first one's start, and the last one's end.
    last_ns: int = 0
    sampled: bool = False


@dataclass
class Work:
    """One scheduler's steps, or one scraped engine's readings."""

    replica: str
    first_ns: int
    last_ns: int
    busy_ns: float = 0
    # Each mean is a sum of weighted values and the sum of their weights.
    running: tuple[float, float] = (0, 0)
    kv_usage: tuple[float, float] = (0, 0)
    running_peak: int | None = None
    waiting_peak: int | None = None
    kv_usage_peak: float | None = None
    sampled: bool = False
