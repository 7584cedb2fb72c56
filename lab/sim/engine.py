"""vLLM's own engine core and scheduler, with stand-ins for a KV connector and a grammar compiler."""

import queue
import random
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future

import torch
from vllm import config as configs
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.structured_output import StructuredOutputManager

from lab.sim.gpu import Executor, Worker
from lab.sim.plan import BLOCK_TOKENS, Call, Plan, Run
from lab.sim.processes import Process

IDLE_S = 1e-3  # vLLM sleeps so long after a step in which nobody could run.


class _OnGpu(configs.VllmConfig):
    use_v2_model_runner = True  # The default where there is Triton.


def config_of(plan: Plan, model: configs.ModelConfig, group: int = 0) -> configs.VllmConfig:
    """What needs a GPU is set after vLLM has checked the rest, or its CPU platform would take it out."""
    limits = {"max_num_seqs": plan.slots, "max_num_batched_tokens": plan.token_budget}
    limits["long_prefill_token_threshold"] = plan.prefill_threshold
    config = configs.VllmConfig(
        model_config=model,
        scheduler_config=configs.SchedulerConfig(**limits, max_model_len=model.max_model_len, is_encoder_decoder=False),
        cache_config=configs.CacheConfig(block_size=BLOCK_TOKENS, enable_prefix_caching=False),
    )
    config.__class__ = _OnGpu
    scheduler, parallel, graphs = config.scheduler_config, config.parallel_config, config.compilation_config
    scheduler.async_scheduling, scheduler.stream_interval = True, plan.stream_interval
    config.cache_config.num_gpu_blocks = plan.cache_tokens // BLOCK_TOKENS
    parallel.tensor_parallel_size, parallel.pipeline_parallel_size = plan.width, plan.stages
    parallel.world_size, parallel.data_parallel_index = plan.width * plan.stages, group
    parallel.distributed_executor_backend = "uni" if plan.in_process else "mp"
    graphs.cudagraph_mode = configs.CUDAGraphMode.FULL_AND_PIECEWISE
    graphs.cudagraph_capture_sizes, graphs.max_cudagraph_capture_size = plan.graph_sizes, plan.graph_sizes[-1]
    if plan.adapter_slots:
        config.lora_config = configs.LoRAConfig(max_loras=plan.adapter_slots)
    if plan.draft_tokens:
        config.speculative_config = configs.SpeculativeConfig(method="ngram", num_speculative_tokens=plan.draft_tokens)
    if any(call.transfer_s for call in plan.calls):
        scheduler.disable_hybrid_kv_cache_manager = True
        config.kv_transfer_config = configs.KVTransferConfig(
            kv_connector=Connector.__name__, kv_connector_module_path=__name__, kv_role="kv_consumer"
        )
    return config


class Connector(KVConnectorBase_V1):
    """Fetches a prompt's cache in the time that its call names."""

    call_of: Callable[[str], Call]

    def __init__(self, vllm_config, role, kv_cache_config) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._due: dict[str, float] = {}

    def get_num_new_matched_tokens(self, request, num_computed_tokens: int) -> tuple[int, bool]:
        remote = self.call_of(request.request_id).transfer_s and not request.num_preemptions
        return (request.num_prompt_tokens - 1, True) if remote else (0, False)

    def update_state_after_alloc(self, request, blocks, num_external_tokens: int) -> None:
        if num_external_tokens:
            self._due[request.request_id] = Process.current.now + self.call_of(request.request_id).transfer_s

    def build_connector_meta(self, scheduler_output) -> KVConnectorMetadata:
        return KVConnectorMetadata()

    def arrived(self, now: float) -> KVConnectorOutput | None:
        names = {name for name, due in self._due.items() if due <= now}
        for name in names:
            del self._due[name]
        return KVConnectorOutput(finished_recving=names) if names else None

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = None  # A worker's half.


class Grammars:
    """vLLM's pool of compiling threads, its backend, and a grammar that allows anything."""

    def __init__(self, call_of: Callable[[str], Call]) -> None:
        self._call_of = call_of
        self._jobs: list[tuple[float, float, Callable[[], object], Future]] = []

    def submit(self, compile_it: Callable, request) -> Future:
        start, future = Process.current.now, Future()
        end = start + self._call_of(request.request_id).compile_s
        self._jobs.append((start, end, lambda: compile_it(request), future))
        return future

    def finish_due(self, process: Process) -> None:
        """Each runs only now, with the clock set back to its own thread's."""
        now, jobs = process.now, self._jobs
        self._jobs = [job for job in jobs if job[1] > now]
        for process.now, self._end, compile_it, future in (job for job in jobs if job[1] <= now):
            future.set_result(compile_it())
        process.now = now

    def compile_grammar(self, *_: object, **__: object) -> "Grammars":
        Process.current.now = self._end
        return self

    def accept_tokens(self, *_: object) -> bool:
        return True

    def is_terminated(self) -> bool:
        return False


class _Scheduler(AsyncScheduler):
    """Scheduling a step and taking in its output each take time."""

    def _update_after_schedule(self, scheduler_output) -> None:
        Process.current.now += 5e-5 + 4e-6 * len(self.running)
        super()._update_after_schedule(scheduler_output)

    def make_stats(self, *_: object, **__: object) -> None:
        Process.current.now += 3e-5 + 3e-6 * len(self.running)


class Engine:
    def __init__(
        self,
        plan: Plan,
        config: configs.VllmConfig,
        spawn: Callable[[float], Process],
        call_of: Callable[[str], Call],
        run: Run,
        rng: random.Random,
    ) -> None:
        self.process = spawn(1)
        self.inbox: deque[tuple[float, object]] = deque()
        size, group = config.parallel_config.world_size, config.parallel_config.data_parallel_index
        workers = [
            Worker(config, rank, group * size + rank, self.process if plan.in_process else spawn(1))
            for rank in range(size)
        ]
        self._grammars = Grammars(call_of)
        grammars = StructuredOutputManager(config)
        grammars.executor = grammars.backend = self._grammars
        grammars.grammar_bitmask = lambda *_: None
        layers = FullAttentionSpec(block_size=BLOCK_TOKENS, num_kv_heads=1, head_size=1, dtype=torch.float32)
        cache = KVCacheConfig(config.cache_config.num_gpu_blocks, [], [KVCacheGroupSpec(["layer"], layers)])
        with self.process:
            scheduler = _Scheduler(config, cache, grammars, BLOCK_TOKENS)
        if scheduler.connector:
            scheduler.connector.call_of = call_of
        # Its own constructor would load a model.
        self._core = core = EngineCore.__new__(EngineCore)
        core.vllm_config, core.scheduler, core.structured_output_manager = config, scheduler, grammars
        core.model_executor = Executor(plan, workers, call_of, run, rng)
        core.model_executor.scheduler = scheduler
        core.batch_queue_size = config.max_concurrent_batches
        core.batch_queue, core.aborts_queue = deque(maxlen=core.batch_queue_size), queue.Queue()
        core.is_mm_encoder_only = core.is_pooling_model = core.check_for_draft_tokens = core.log_stats = False
        core.mm_receiver_cache = core.request_block_hasher = None
        core._weight_version = "default"

    @property
    def due(self) -> float:
        """When it next has something to do."""
        if self._core.scheduler.has_requests() or self._core.batch_queue:
            return self.process.now
        return max(self.process.now, self.inbox[0][0]) if self.inbox else float("inf")

    def step(self) -> Iterator[list]:
        """One turn of vLLM's busy loop. Yields the outputs for the front end."""
        core, process = self._core, self.process
        process.wait_until(self.due)
        with process:
            now = process.now
            while self.inbox and self.inbox[0][0] <= now:
                process.now, message = self.inbox.popleft()  # Another thread prepares it as it comes.
                prepared = core.preprocess_add_request(message)
                process.now = now
                core.add_request(*prepared)
            self._grammars.finish_due(process)
            outputs, executed = core.step_with_batch_queue()
        yield from (batch.outputs for batch in (outputs or {}).values())
        if not executed and core.scheduler.has_requests():
            process.now += IDLE_S
