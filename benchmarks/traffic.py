"""The batches of one busy replica, a second each, as its agent sends them.

The replay's model of vLLM's scheduler serves 200 requests/s in 100 steps/s on 8 ranks and 8 GPUs. Prompts and
outputs are log-normal. The tail comes from long prompts, bursts that fill the slots, collections and a slow rank.
The traffic is one lap of an endless loop: what runs at its end is what ran at its start, one lap on.
"""

import random
import uuid
from collections import deque
from dataclasses import dataclass, replace
from itertools import accumulate

from laggard.diagnosis.replay.schedulers import SCHEDULERS
from laggard.diagnosis.replay.schedulers.base import Jobs
from laggard.records.batches import FULL_EVERY_NS
from laggard.records.engines import EngineSettings
from laggard.records.latency import note_chunks
from laggard.records.rows import (
    TABLES,
    AgentStatus,
    GpuSample,
    HostSample,
    Pause,
    Process,
    RankStep,
    Records,
    Request,
    Step,
    Trace,
)

REQUESTS_PER_S, STEPS_PER_S, RANKS, SAMPLES_PER_S = 200, 100, 8, 10
SLOTS, BUDGET, TENANTS, TRACED = 320, 4096, 50, 0.04
FLAGS = {"--max-num-seqs": str(SLOTS), "--max-num-batched-tokens": str(BUDGET)}
MAX_OUTPUT = 1024
RUNNING = 260  # On average.
FIRST_STEP = 10**6
MODEL = "meta-llama/Llama-3.1-70B-Instruct"
PROCESSES = ("api", "engine", *(f"worker{rank}" for rank in range(RANKS)))


@dataclass(slots=True)
class _Job:
    index: int  # Within its lap.
    lap: int
    came: int  # This and the next two are steps, counted from the lap's start.
    prompt: int
    output: int
    admitted: int = 0
    first_token: int = 0
    computed: int = 0


class Replica:
    def __init__(
        self, seed: int, seconds: int, origin_ns: int, rate: float = REQUESTS_PER_S, lasting_s: int | None = None
    ) -> None:
        """At a higher rate requests are shorter, so the engine does as much work. So it does if all last so long."""
        self._scale, self._output = REQUESTS_PER_S / rate, (lasting_s or 0) * STEPS_PER_S
        self._lead_steps = MAX_OUTPUT + max(MAX_OUTPUT, self._output)  # So that the lap begins with a full engine.
        rate = RUNNING / lasting_s if lasting_s else rate
        self._rng = rng = random.Random(seed)
        self.name, self.scheduler = f"llama-70b-{rng.getrandbits(36):09x}", f"{rng.getrandbits(32):08x}"
        self.gpus = [f"GPU-{uuid.UUID(int=rng.getrandbits(128))}" for _ in range(RANKS)]
        self.seconds, self.steps, self.requests = seconds, seconds * STEPS_PER_S, round(seconds * rate)
        self._seed, self._origin_ns = seed, origin_ns
        self.named: dict[str, tuple[int, int]] = {}  # Each id's lap and index.

    def batches(self) -> list[Records]:
        steps, jobs, costs = self._schedule()
        rows = Records(steps=steps)
        self._time_steps(rows, costs)
        batches = [Records() for _ in range(self.seconds)]
        for job in jobs:
            request, chunks = self._request(job)
            rows.requests.append(request)
            if self._rng.random() < TRACED:
                rows.traces.append(Trace(request.id, request.end_ns, self.name, "slow", True, chunks, [1] * job.output))
            for second in range(
                max(0, self._second(request.start_ns)), min(self._second(request.end_ns), self.seconds)
            ):
                rows.running.append(self._as_it_ran(request, self._heartbeat_ns(second)))
        self._sample(rows)
        for name, table in rows.tables():
            for row in sorted(table, key=TABLES[name].identity):
                if 0 <= (second := self._second(getattr(row, TABLES[name].time))) < self.seconds:
                    getattr(batches[second], name).append(row)
        return batches

    def _second(self, t_ns: int) -> int:
        return (t_ns - self._origin_ns) // 10**9

    def _heartbeat_ns(self, second: int) -> int:
        return self._origin_ns + (second + 1) * 10**9 - 1

    def _ids(self, job: _Job) -> tuple[str, str]:
        bits = random.Random(f"{self._seed} {job.lap} {job.index}").getrandbits(96)
        request_id = f"chatcmpl-{bits >> 32:016x}"
        self.named[request_id] = job.lap, job.index
        return request_id, f"{request_id}-{bits & 0xFFFFFFFF:08x}"

    def _arrivals(self) -> deque[_Job]:
        rng, bursts = self._rng, [self._rng.randrange(self.steps) for _ in range(max(1, self.seconds // 10))]
        came = sorted(
            rng.choice(bursts) if rng.random() < 0.04 else rng.randrange(self.steps) for _ in range(self.requests)
        )
        drawn = [(self._scale * rng.lognormvariate(5.5, 1), self._scale * rng.lognormvariate(4.6, 0.7)) for _ in came]
        sizes = [(min(int(read) + 8, 30_000), self._output or min(int(made) + 2, MAX_OUTPUT)) for read, made in drawn]
        return deque(
            _Job(index, lap, step + lap * self.steps, *sizes[index])
            for lap in range(-self._lead_steps // self.steps, 2 + MAX_OUTPUT // self.steps)
            for index, step in enumerate(came)
            if step + lap * self.steps >= -self._lead_steps
        )

    def _schedule(self) -> tuple[list[Step], list[_Job], list[float]]:
        """The lap's steps, without times; the jobs that it holds; and what each step's work costs."""
        coming, waiting, running = self._arrivals(), deque(), {}
        prompts, outputs, nothing = [job.prompt for job in coming], [job.output for job in coming], [0] * len(coming)
        settings = EngineSettings(FLAGS | {"--async-scheduling": "false"}, "vllm")
        plan = SCHEDULERS["vllm"].plan(settings, Jobs(prompts, outputs, outputs, nothing, nothing), [])
        next(plan)
        steps, jobs, costs, left = [], [], [], []
        for number in range(-self._lead_steps, self.steps + 2 * STEPS_PER_S):
            while coming and coming[0].came < number:
                waiting.append(coming.popleft())
            step = Step(FIRST_STEP + number, 0, 0, self.name, self.scheduler, leaves=left)
            step.full = number % (FULL_EVERY_NS * STEPS_PER_S // 10**9 * 3 // 4) == 0
            _, _, prefills, prefill, _ = plan.send(len(prompts) - len(coming)) or (0, 0, 0, 0, 0)
            # The plan has only sums. Prompts are read in turn, and at most the newest is left unfinished.
            newest, unread, context, left = next(reversed(running.values()), None), prefill, 0, []
            for _ in range(prefills - bool(newest and newest.computed < newest.prompt)):
                job = waiting.popleft()
                job.admitted, running[self._ids(job)[1]] = number, job
            for name, job in running.items():
                reads = max(0, min(unread, job.prompt - job.computed))
                if reads or job.computed == job.prompt or step.full:
                    step.join_ids.append(name)
                    step.join_prefill.append(reads)
                    step.join_decode.append(int(not reads))
                    step.join_context.append(job.computed)
                job.computed += reads or 1
                unread, context = unread - reads, context + job.computed
                if job.computed < job.prompt:
                    step.silent.append(name)
                elif job.computed == job.prompt:
                    job.first_token = number
                    jobs.append(job)
                elif job.computed == job.prompt + job.output - 1:
                    left.append(name)
            step.running, step.waiting, step.kv_usage = (
                len(running),
                len(waiting),
                round(context / (400_000 + SLOTS * self._output), 4),
            )
            if 0 <= number < self.steps:
                steps.append(step)
                costs.append(4 + 0.008 * len(running) + 0.004 * prefill + 5e-6 * context)
            for name in left:
                del running[name]
        return steps, [job for job in jobs if job.first_token + job.output > -STEPS_PER_S], costs

    def _time_steps(self, rows: Records, costs: list[float]) -> None:
        rng, slow_from = self._rng, self._rng.randrange(self.steps)
        slow = range(slow_from, slow_from + self.steps // 30)
        own = [
            [cost * rng.gauss(0.85, 0.015) * (1.6 if rank == 3 and n in slow else 1) for rank in range(RANKS)]
            for n, cost in enumerate(costs)
        ]
        pauses = [rng.uniform(40, 150) if rng.random() < 0.001 else 0 for _ in costs]
        lengths = [max(ranks) + rng.gauss(1.2, 0.05) + pause for ranks, pause in zip(own, pauses, strict=True)]
        scale = self.seconds * 1e9 / sum(lengths)
        self._starts = [round(scale * t) for t in accumulate(lengths, initial=0)]
        for n, step in enumerate(rows.steps):
            step.start_ns, step.end_ns = self._start_ns(n), self._start_ns(n + 1) - rng.randrange(10_000, 40_000)
            step.scheduled_ns = step.start_ns + rng.randrange(200_000, 400_000)
            step.executed_ns = step.end_ns - rng.randrange(100_000, 200_000)
            if pauses[n]:
                rows.pauses.append(
                    Pause("engine", "gc", step.start_ns, step.start_ns + round(scale * pauses[n]), self.name)
                )
            for rank, ms in enumerate(own[n]):
                start_ns = step.scheduled_ns + round(scale * pauses[n]) + rng.randrange(20_000, 90_000)
                row = RankStep(step.step, rank, start_ns, start_ns + rng.randrange(10**6, 2 * 10**6), self.name)
                row.scheduler, row.gpu, row.collectives = self.scheduler, self.gpus[rank], 161
                row.step_ns = round(scale * (max(own[n]) + rng.gauss(0.6, 0.01)))
                row.collective_ns, row.cpu_ns = row.step_ns - round(scale * ms), rng.randrange(900_000, 10**6)
                rows.ranks.append(row)

    def _start_ns(self, step: int) -> int:
        lap, within = divmod(step, self.steps)
        return self._origin_ns + lap * self.seconds * 10**9 + self._starts[within]

    def _request(self, job: _Job) -> tuple[Request, list[int]]:
        rng = random.Random(f"{self._seed} {job.index}")  # The same in each lap.
        (request_id, engine_id), last = self._ids(job), job.first_token + job.output
        submitted_ns = rng.randrange(self._start_ns(job.came), self._start_ns(job.came + 1))
        start_ns = submitted_ns - round(rng.lognormvariate(14, 0.4))
        chunks = [self._start_ns(n + 1) + 200_000 + int(600_000 * rng.random()) for n in range(job.first_token, last)]
        row = Request(request_id, start_ns, chunks[-1] + rng.randrange(200_000, 600_000), sources=["recorder"])
        row.replica, row.model, row.route = self.name, MODEL, "/v1/chat/completions"
        row.tenant = f"tenant-{min(int(rng.paretovariate(0.7)), TENANTS):016x}"
        row.labels = {"pod": self.name, "node": f"node-{self.name}", "version": "2026.12.1"}
        row.gpus, row.engine_ids, row.finish_reason, row.http_status = sorted(self.gpus), [engine_id], "stop", 200
        row.prompt_tokens, row.output_tokens, row.max_tokens = job.prompt, job.output, MAX_OUTPUT
        row.request_bytes, row.cached_tokens, row.preemptions = 4 * job.prompt + rng.randrange(90, 200), 0, 0
        row.arrival_ns, row.submitted_ns = start_ns, submitted_ns
        row.queued_ns = self._start_ns(job.came + 1) - rng.randrange(1000, 9000)
        row.first_scheduled_ns = self._start_ns(job.admitted)
        row.first_token_ns, row.last_token_ns = (
            self._start_ns(n) - rng.randrange(10_000, 40_000) for n in (job.first_token + 1, last)
        )
        row.frontend_done_ns = chunks[-1] - rng.randrange(20_000, 90_000)
        row.collective_ns = round((row.last_token_ns - row.first_scheduled_ns) * rng.gauss(0.1, 0.005))
        note_chunks(row, chunks)
        return row, chunks

    @staticmethod
    def _as_it_ran(row: Request, t_ns: int) -> Request:
        marks = ("submitted_ns", "queued_ns", "first_scheduled_ns", "first_token_ns", "first_chunk_ns")
        known = {name: getattr(row, name) for name in marks if getattr(row, name) <= t_ns}
        kept = ("sources", "replica", "model", "route", "tenant", "gpus", "engine_ids", "prompt_tokens", "arrival_ns")
        return Request(row.id, row.start_ns, t_ns, "running", **known, **{name: getattr(row, name) for name in kept})

    def _sample(self, rows: Records) -> None:
        rng, cpu_ns, waited_ns = self._rng, [0] * len(PROCESSES), [0] * len(PROCESSES)
        for tick in range(self.seconds * SAMPLES_PER_S):
            t_ns = self._origin_ns + tick * 10**9 // SAMPLES_PER_S + rng.randrange(10**6)
            for n, process in enumerate(PROCESSES):
                cpu_ns[n] += rng.randrange(6 * 10**7, 10**8)
                waited_ns[n] += rng.randrange(10**6)
                counters = cpu_ns[n], waited_ns[n], cpu_ns[n] // 10**7 * 11 * 10**6, 0
                rows.host.append(
                    HostSample(t_ns + n * 90_000 + rng.randrange(9000), process, self.name, 100 + n, "R", *counters)
                )
            rows.gpus += [self._gpu_sample(t_ns + rng.randrange(10**6), rank) for rank in range(RANKS)]
        engine = Process(0, "", self.name, self.name, engine="vllm", model=MODEL, device="cuda", settings=FLAGS)
        for second in range(self.seconds):
            t_ns = self._heartbeat_ns(second)
            rows.agents.append(AgentStatus(t_ns, self.name, running=SLOTS))
            for n, process in enumerate(PROCESSES) if second % 10 == 0 else ():
                rank, gpu = (n - 2, self.gpus[n - 2]) if n >= 2 else (None, "")
                rows.processes.append(replace(engine, t_ns=t_ns, process=process, pid=100 + n, rank=rank, gpu=gpu))

    def _gpu_sample(self, t_ns: int, rank: int) -> GpuSample:
        rng, row = self._rng, GpuSample(t_ns, self.gpus[rank], self.name, "NVIDIA H100 80GB HBM3", rank)
        row.sm_clock_mhz, row.max_sm_clock_mhz, row.memory_clock_mhz = 1980 - 15 * rng.randrange(4), 1980, 2619
        row.temperature_c, row.memory_temperature_c = rng.randrange(62, 66), rng.randrange(70, 73)
        row.power_w, row.power_limit_w, row.throttle_mask = round(rng.gauss(560, 40), 3), 700.0, 0
        row.utilization_percent, row.memory_utilization_percent = rng.randrange(88, 100), rng.randrange(40, 60)
        row.memory_used_bytes, row.memory_total_bytes = 74 << 30, 80 << 30
        row.power_cap_ns_total = row.sync_boost_ns_total = row.sw_thermal_ns_total = row.hw_thermal_ns_total = 0
        row.power_brake_ns_total = row.ecc_corrected_total = row.ecc_uncorrected_total = 0
        row.pids = [102 + rank]
        return row
