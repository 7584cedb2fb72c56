"""The model engine with ranks 2 and 3 on a second host, whose clock is off."""

from dataclasses import replace

from laggard.records.rows import INSTANTS, TABLES, Pause, Process, Records
from tests.support.engine_model import Engine, gpu_samples, host_samples, ns

SPELL, SECONDS = (2000, 4000), 6
HOT = {"sm_clock_mhz": 1200, "throttle_mask": 0x20}
REMOTE = {2, 3, "worker2", "worker3", "GPU-2", "GPU-3"}
_STOPPED, _SLOWED = {"stops": [(3000, 800)]}, {"slow": [(*SPELL, 1.5, 3)]}

# The cause that each shows on rank 3: the engine's part in it, and what the second host saw.
FAULTS = {
    "rank_straggler": (_SLOWED, {"gpus": gpu_samples(4, SPELL, [3], SECONDS + 2, **HOT)}),
    "gpu_throttling": (_SLOWED | {"collectives": False}, {"gpus": gpu_samples(4, SPELL, [3], SECONDS + 2, **HOT)}),
    "gc_pause": (_STOPPED, {"pauses": [Pause("worker3", "gc", ns(3000), ns(3800))]}),
    "host_stall": (_STOPPED, {"host": host_samples("worker3", (3000, 3800), SECONDS + 2, state="T")}),
}


def engine(fault=None, **options):
    """With the clocks in step. Each host numbers its processes from 7."""
    faulty, seen = FAULTS[fault] if fault else ({}, {})
    records = replace(Engine(**{"seconds": SECONDS, "rate": 8, "ranks": 4} | faulty | options).run(), **seen)
    records.processes[0].host = "head"
    records.processes += [
        Process(ns(0), f"worker{n}", host="second" if n in REMOTE else "head", pid=7 + n % 2, rank=n, gpu=f"GPU-{n}")
        for n in range(4)
    ]
    return records


def is_remote(row):
    return any(getattr(row, name, None) in REMOTE for name in ("rank", "process", "uuid"))


def changed(records, change):
    """`change` gives each row, or None to leave it out."""
    tables = {name: filter(None, map(change, rows)) for name, rows in records.tables()}
    return Records(**{name: sorted(rows, key=TABLES[name].identity) for name, rows in tables.items()})


def moved(row, by_ns):
    times = (name for name in row.__slots__ if name in ("t_ns", *INSTANTS))
    return replace(row, **{name: t_ns + by_ns for name in times if (t_ns := getattr(row, name)) is not None})


def skewed(records, ahead_ns):
    """`ahead_ns` is a number, or gives one for each time."""

    def on_its_clock(row):
        t_ns = getattr(row, "t_ns", None) or row.start_ns
        return moved(row, ahead_ns(t_ns) if callable(ahead_ns) else ahead_ns) if is_remote(row) else row

    return changed(records, on_its_clock)
