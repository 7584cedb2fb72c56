"""The made-up engine with several steps in flight, by the rules of vLLM's step loop."""

from collections import deque
from dataclasses import dataclass

from laggard.records.batches import Work
from laggard.records.rows import RankStep, Step
from tests.support.engine_model import Engine, ns


@dataclass
class Overlapping(Engine):
    """A pipeline, or with one stage a GPU whose steps the scheduler launches itself."""

    stages: tuple = (1,)
    ahead: int = 0  # Steps that are scheduled before there is a stage for them: async scheduling.
    launch: float = 0.5
    prefill_launch: float = 0  # What a prefill adds to a launch. Its kernels run meanwhile.

    def _steps(self):
        coming, waiting, running, in_flight = sorted(self.jobs, key=lambda job: -job.at), [], [], deque()
        self._free, self._sampled, self._turn = [0] * len(self.stages), {}, {}
        t, number = 0, self.first_number
        while coming or waiting or running or in_flight:
            if not (waiting or running or in_flight):
                t = max(t, coming[-1].at + 0.3)
            while coming and coming[-1].at + 0.3 <= t:
                waiting.append(coming.pop())
            if waiting or running:
                batch = self._pick(number, waiting, running)
                step = Step(number, ns(t), 0, running=len(running), waiting=len(waiting), kv_usage=0.6)
                t, done = self._pass(number, t + 0.05, batch)
                step.silent = [job.id for job in batch if job.computed < job.prompt]
                in_flight.append((step, batch, done))
                number += 1
                if len(in_flight) < len(self.stages) + self.ahead:
                    continue
            step, batch, done = in_flight.popleft()
            t = max(t, done) + 0.05
            step.end_ns = ns(t)
            for job in batch:
                job.tokens += [t] * (job.id not in step.silent)
            running[:] = [job for job in running if len(job.tokens) < job.output]
            yield step, {job.id: work for job, work in batch.items()}

    def _pick(self, number, waiting, running):
        batch, left = {}, self.budget
        for job in [*running, *waiting]:
            if not left or (job not in running and len(running) >= self.slots):
                break
            if job not in running:
                running.append(waiting.pop(0))
            if tokens := min(left, max(0, job.prompt - job.computed)):
                batch[job] = Work(tokens, 0, job.computed)
            elif number >= self._turn[job] and job.computed < job.prompt + job.output - 1:
                batch[job], tokens = Work(0, 1, job.computed), 1
            if tokens:
                self._turn[job], left, job.computed = number + len(self.stages), left - tokens, job.computed + tokens
        return batch

    def _pass(self, number, t, batch):
        """When the scheduler is free again, and when the step is done."""
        if not batch:
            return t, t
        cost = self.scale * (8 + sum(0.05 * work.decode + 0.04 * work.prefill for work in batch.values()))
        launched = t + self.launch + self.prefill_launch * any(work.prefill for work in batch.values())
        done = max([t, *(self._sampled[job] for job, work in batch.items() if work.decode)])
        for rank, share in enumerate(self.stages):
            factors = [factor for start, end, factor, who in self.slow if start <= t < end and who in (None, rank)]
            began, kernels = max(t, self._free[rank]), cost * share * max([1, *factors]) * self.rng.gauss(1, self.noise)
            done = self._free[rank] = max(max(done, began) + kernels, launched)
            self.records.ranks.append(RankStep(number, rank, ns(t), ns(launched), step_ns=round((done - began) * 1e6)))
        for job in batch:
            self._sampled[job], job.first_step = done, t if job.first_step is None else job.first_step
        return launched if len(self.stages) == 1 else t, done
