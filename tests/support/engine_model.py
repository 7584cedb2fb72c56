"""A made-up GPU engine with continuous batching, whose every delay is known. Times are milliseconds.

The real engine is in `lab`. This one gives each cause a quick case, and one in which it must stay silent, at the
step sizes and costs of a GPU, which no recording here has.
"""

import random
from dataclasses import dataclass, field
from itertools import accumulate

from laggard.records.batches import Work, compress
from laggard.records.latency import note_chunks
from laggard.records.rows import TABLES, GpuSample, HostSample, Pause, Process, RankStep, Records, Request, Step

ORIGIN = 1_700_000_000 * 10**9


def ns(ms):
    return ORIGIN + round(ms * 1e6)


@dataclass(eq=False)
class Job:
    id: str
    at: float
    prompt: int
    output: int
    tenant: str = "acme"
    unread: float = 0  # How long its client leaves the output.
    computed: int = 0
    first_step: float | None = None
    tokens: list = field(default_factory=list)


@dataclass
class Engine:
    seconds: float = 12
    rate: float = 20
    slots: int = 64
    budget: int = 2048
    cache: int = 10**7
    ranks: int = 1
    collectives: bool = True
    first_number: int = 1000
    seed: int = 0
    output: tuple = (20, 60)
    jobs: list = field(default_factory=list)
    stops: list = field(default_factory=list)  # (at, length): the step that is running then takes that much longer.
    slow: list = field(default_factory=list)  # (from, to, factor, rank or None for all).
    # With `launch`, ranks are a GPU's as recorded by default: their hosts' times span only a launch of that length.
    launch: float = 0
    late: list = field(default_factory=list)  # (from, to, ms, rank, every nth step): it launches that much later.
    stages: tuple = ()  # Each rank is a pipeline stage, with this share of the work.
    scale: float = 1  # Of every step's cost.
    noise: float = 0.01
    settings: dict = field(default_factory=dict)
    blocks: list = field(default_factory=list)  # (from, to) of the front end.
    held_back: tuple = (0, 0)  # Meanwhile nobody is let in, for no reason that the engine shows.

    def run(self):
        self.rng, self.records, at = random.Random(self.seed), Records(), 0
        while (at := at + self.rng.expovariate(self.rate / 1000)) < self.seconds * 1000:
            sizes = self.rng.randint(20, 300), self.rng.randint(*self.output)
            self.jobs.append(Job(f"r{len(self.jobs)}", at, *sizes, self.rng.choice(("acme", "birch"))))
        self.records.steps = list(compress(self._steps()))
        self.records.requests = sorted(map(self._request, self.jobs), key=TABLES["requests"].identity)
        self.records.pauses = [Pause("api", "loop_lag", ns(start), ns(end)) for start, end in self.blocks]
        settings = {"--max-num-seqs": str(self.slots), "--max-num-batched-tokens": str(self.budget)}
        if self.stages:
            settings["--pipeline-parallel-size"] = str(len(self.stages))
        self.records.processes = [Process(ns(0), "engine", pid=7, settings=settings | self.settings)]
        return self.records

    def _unblocked(self, t):
        return max([t, *(end for start, end in self.blocks if start <= t < end)])

    def _steps(self):
        coming, waiting, running = sorted(self.jobs, key=lambda job: -self._unblocked(job.at)), [], []
        t, number = 0, self.first_number
        while coming or waiting or running:
            if not waiting and not running:
                t = max(t, self._unblocked(coming[-1].at) + 0.3)
            while coming and self._unblocked(coming[-1].at) + 0.3 <= t:
                waiting.append(coming.pop())
            batch, evicted = self._schedule(t, waiting, running)
            end = t + self._execute(number, t, batch.values())
            step = Step(number, ns(t), ns(end), preempted=evicted, running=len(running), waiting=len(waiting))
            step.kv_usage = min(1, sum(job.prompt + len(job.tokens) for job in running) / self.cache)
            for job, work in batch.items():
                job.computed += work.prefill + work.decode
                job.first_step = t if job.first_step is None else job.first_step
                if job.computed >= job.prompt + len(job.tokens):
                    job.tokens.append(end)
                else:
                    step.silent.append(job.id)
            running[:] = [job for job in running if len(job.tokens) < job.output]
            yield step, {job.id: work for job, work in batch.items()}
            t, number = end, number + 1

    def _schedule(self, t, waiting, running):
        def held():
            return sum(job.prompt + len(job.tokens) for job in running)

        evicted, batch, left = [], {}, self.budget
        while held() > self.cache:
            waiting.insert(0, running.pop())
            waiting[0].computed = 0
            evicted.append(waiting[0].id)
        for job in [*running, *waiting]:
            if job not in running:
                fits = held() + job.prompt + len(job.tokens) < self.cache and len(running) < self.slots
                if not (fits and left and not evicted) or self.held_back[0] <= t < self.held_back[1]:
                    break
                running.append(waiting.pop(0))
            if tokens := min(left, job.prompt + len(job.tokens) - job.computed):
                reads = tokens > 1 or not job.tokens
                batch[job], left = Work(tokens * reads, tokens * (not reads), job.computed), left - tokens
        return batch, evicted

    def _execute(self, number, t, works):
        cost = 8 + sum(0.05 * w.decode + 0.04 * w.prefill + 2e-6 * w.context * (w.prefill + 5) for w in works)
        own = []
        for rank, share in enumerate(self.stages or [1] * self.ranks):
            factors = [factor for start, end, factor, who in self.slow if start <= t < end and who in (None, rank)]
            own.append(cost * self.scale * share * max([1, *factors]) * max(0.1, self.rng.gauss(1, self.noise)))
        if self.stages:
            return self._through_stages(number, t, own)
        if self.launch:
            return self._launched(number, t, max(own))
        total = max(own) + sum(length for at, length in self.stops if t <= at < t + max(own))
        for rank, ms in enumerate(own):
            waited = round((max(own) - ms + 0.1) * 1e6) if self.collectives else None
            times = {"step_ns": round(total * 1e6), "collective_ns": waited}
            self.records.ranks.append(RankStep(number, rank, ns(t), ns(t + total), gpu=f"GPU-{rank}", **times))
        return total

    def _through_stages(self, number, t, own):
        """Each stage's step includes its wait for those before it."""
        for rank, done in enumerate(accumulate(own)):
            waited = round((done - own[rank]) * 1e6) if self.collectives else None
            times = {"step_ns": round(done * 1e6), "collective_ns": waited}
            self.records.ranks.append(RankStep(number, rank, ns(t), ns(t + (self.launch or done)), **times))
        return sum(own)

    def _launched(self, number, t, kernels):
        starts = [self.launch * self.rng.expovariate(10) for _ in range(self.ranks)]
        for start, end, ms, rank, every in self.late:
            starts[rank] += ms * (start <= t < end and number % every == 0)
        total = max(starts) + self.launch + kernels
        for rank, start in enumerate(starts):
            span = ns(t + start), ns(t + start + self.launch)
            self.records.ranks.append(RankStep(number, rank, *span, gpu=f"GPU-{rank}", step_ns=round(total * 1e6)))
        return total

    def _request(self, job):
        arrival, done = self._unblocked(job.at), self._unblocked(job.tokens[-1]) + 0.3
        marks = {"arrival_ns": arrival, "submitted_ns": arrival + 0.3, "first_scheduled_ns": job.first_step}
        marks |= {"first_token_ns": job.tokens[0], "last_token_ns": job.tokens[-1], "frontend_done_ns": done}
        sizes = {"prompt_tokens": job.prompt, "output_tokens": job.output, "tenant": job.tenant}
        row = Request(job.id, ns(job.at), ns(done + 0.2 + job.unread), observer="client", **sizes)
        for name, ms in marks.items():
            setattr(row, name, ns(ms))
        note_chunks(row, [ns(self._unblocked(t) + 0.4) for t in job.tokens])
        return row


def host_samples(process, during, seconds=14, waiting=0.0, throttled=0.0, **fields):
    """Every 100 ms. `during` (from, to), it spends these shares of the time so, and has these fields."""
    rows, inside = [], 0
    for t in range(0, seconds * 1000, 100):
        now = during[0] <= t < during[1]
        inside += 100 * now
        counters = {
            "runqueue_wait_ns": round((t * 0.02 + inside * waiting) * 1e6),
            "throttled_ns": round(inside * throttled * 1e6),
        }
        rows.append(HostSample(ns(t), process, **counters, **(fields if now else {})))
    return rows


def gpu_samples(gpus, during, which, seconds=14, **fields):
    """Every 100 ms. `during` (from, to), the GPUs in `which` have these fields."""
    usual = {"sm_clock_mhz": 1980, "throttle_mask": 0, "pids": [7]}
    return [
        GpuSample(ns(t), f"GPU-{gpu}", **usual | (fields if gpu in which and during[0] <= t < during[1] else {}))
        for t in range(0, seconds * 1000, 100)
        for gpu in range(gpus)
    ]
